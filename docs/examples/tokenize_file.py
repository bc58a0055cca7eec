"""Tokenize a text file in two processes, with a method of an object that has a logger and a lock.

    python tokenize_file.py [FILE] [--no-patch] [--processes N]

It needs datasets and transformers, and downloads one tokenizer. FILE defaults to Python's licence.
With --no-patch it ends in "PicklingError: logger cannot be pickled".
"""

import argparse
import hashlib
import logging
import os
import sysconfig
import threading

from datasets import load_dataset
from transformers import AutoTokenizer

import safepickle

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LICENCE = os.path.join(sysconfig.get_path("stdlib"), "LICENSE.txt")


class Encoder:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.lock = threading.Lock()
        self.log = logging.Logger("encoder", logging.INFO)
        self.log.addHandler(logging.StreamHandler())

    def encode(self, batch):
        with self.lock:
            self.log.info("encoding %d lines", len(batch["text"]))
            return {"ids": self.tokenizer(batch["text"], truncation=True)["input_ids"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", default=LICENCE)
    parser.add_argument("--no-patch", action="store_true")
    parser.add_argument("--processes", type=int, default=2, help="0 stays in this process")
    options = parser.parse_args()

    if not options.no_patch:
        safepickle.patch(fingerprints=True)  # the whole fix; the option gives cache hits too

    lines = load_dataset("text", data_files=options.file, split="train")
    encoded = lines.map(Encoder().encode, batched=True, num_proc=options.processes or None)

    ids = list(encoded["ids"])
    digest = hashlib.sha256(repr(ids).encode()).hexdigest()[:16]
    print(f"{len(ids)} lines, {sum(map(len, ids))} tokens, digest {digest}")


if __name__ == "__main__":
    main()
