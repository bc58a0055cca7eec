"""Write the sample of imported data beside this file. That of a release is never rewritten."""

import shutil
import sys
import tempfile
import types
from pathlib import Path

import safepickle

CELL = "from project import RESULTS, state\nRESULTS['score'], state.step = 1, 7"

with tempfile.TemporaryDirectory() as folder:
    shutil.copy(Path(__file__).with_name("project.txt"), Path(folder, "project.py"))
    sys.path.insert(0, folder)
    module = types.ModuleType("notes")
    exec(CELL, vars(module))
    safepickle.dump_module(Path(__file__).with_name("imported_data.zip"), module)
