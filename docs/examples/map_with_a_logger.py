"""`Dataset.map` in two processes fails on a logger, and then passes with `safepickle.patch()`.

    python map_with_a_logger.py

It needs the extra `datasets`, and downloads nothing.
"""

import logging
import pickle
import sys

import datasets

import safepickle


class WordCounter:
    """A step of a pipeline, with a logger of its own that `logging.getLogger` does not know."""

    def __init__(self):
        self.log = logging.Logger("counter", logging.WARNING)

    def count(self, row):
        self.log.debug("counting %r", row["text"])
        return {"words": len(row["text"].split())}


def count_words():
    texts = datasets.Dataset.from_dict({"text": ["one", "one two", "one two three"]})
    return list(texts.map(WordCounter().count, num_proc=2)["words"])


def main():
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()

    try:
        count_words()
    except pickle.PicklingError as error:
        print(f"without the patch: PicklingError: {error}")
    else:
        sys.exit("these versions of datasets and dill need no patch for a logger")

    safepickle.patch()  # the whole fix
    print("with the patch:", count_words())


if __name__ == "__main__":
    main()
