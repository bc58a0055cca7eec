"""Time `dump_module` and `load_module` beside dill's, and check the target.

    python tests/benchmarks/saved_modules.py [MEGABYTES]

The state is 1,000 MB of frames by default. Ours also has a generator, which dill could not save.
Each step runs in a fresh interpreter, and the best of three counts. Ours syncs its file to disk, so
dill is timed both as it is and with a sync.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = 0.5
ROUNDS = 3
STEP = Path(__file__).parent / "programs" / "save_or_restore.py"


def run_round(library, rows):
    """The seconds to save, to save and sync, and to restore."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(STEP, Path(folder, "step.py"))
        command = [sys.executable, "-W", "ignore", "step.py", library]
        saving, loading = (
            json.loads(subprocess.check_output([*command, action, str(rows)], cwd=folder))
            for action in ("dump", "load")
        )
    return *saving, loading[0]


if __name__ == "__main__":
    rows = int(sys.argv[1] if sys.argv[1:] else 1000) * 1_250
    rounds = [[run_round(name, rows) for name in ("safepickle", "dill")] for _ in range(ROUNDS)]
    ours, dills = ([*map(min, zip(*side, strict=True))] for side in zip(*rounds, strict=True))
    figures = {
        "save": (ours[0], dills[0]),
        "save, dill's synced too": (ours[1], dills[1]),
        "restore": (ours[2], dills[2]),
        "save and restore": (ours[0] + ours[2], dills[0] + dills[2]),
    }
    for title, (our, their) in figures.items():
        print(f"{title:24} {our:6.2f} s beside dill's {their:6.2f} s: {our / their:.2f}")
    our, their = figures["save and restore"]
    print(f"target of {TARGET} {'met' if our <= TARGET * their else 'missed'}")
    sys.exit(our > TARGET * their)
