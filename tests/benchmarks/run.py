"""Run the benchmarks, and print the tables of docs/performance.md. Needs the extra `benchmarks`."""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PAGE = FOLDER.parent.parent / "docs" / "performance.md"
TABLES = ["main_job", "pickling", "pooling", "patching", "other_work"]
PEERS = ["cloudpickle", "pyfory", "dill", "multiprocess", "loky", "mpire", "datasets"]


def machine():
    peers = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PEERS)
    system = f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}"
    return f"Measured on {system} and Python {platform.python_version()}, with\n{peers}.\n"


def measure(name, quick):
    """The table that a script prints. Each has an interpreter of its own."""
    start = time.perf_counter()
    command = [sys.executable, FOLDER / f"{name}.py", *(["--quick"] if quick else [])]
    table = subprocess.check_output(command, text=True)
    print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return table


def write(name, text):
    between = re.compile(f"(<!-- {name} -->).*?(<!-- end -->)", re.DOTALL)
    page, found = between.subn(lambda at: f"{at[1]}\n\n{text}\n{at[2]}", PAGE.read_text("utf-8"))
    if found != 1:
        sys.exit(f"{PAGE} must have one pair of markers for {name}")
    PAGE.write_text(page, "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="also put the tables in the page")
    mode.add_argument("--quick", action="store_true", help="only check that the scripts run")
    options = parser.parse_args()
    for name in ["machine", *options.only]:
        text = machine() if name == "machine" else measure(name, options.quick)
        print(text, flush=True)
        if options.write:
            write(name, text)


if __name__ == "__main__":
    main()
