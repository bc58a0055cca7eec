"""Store a corpus case's payload, which every later release must load.

python tests/stored/store.py CASE [default|portable|by-value]
"""

import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))


def store(name, way="default"):
    import cases

    target = HERE / "payloads" / f"{name}.{way}.pickle"
    if target.exists():
        sys.exit(f"{target.name} exists, and a stored payload is never replaced")
    (case,) = (case for case in cases.CASES if case["name"] == name)
    with tempfile.TemporaryDirectory() as folder:
        cases.prepare(case, Path(folder))
        cases.dump(case, way, folder)
        shutil.copy(Path(folder, way), target)


if __name__ == "__main__":
    store(*sys.argv[1:])
