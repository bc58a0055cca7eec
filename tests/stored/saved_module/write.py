"""Write the samples of a saved module beside this file. Those of a release are never rewritten."""

import linecache
import types
from pathlib import Path

import safepickle

CELL = """\
from collections import OrderedDict
RATE = 2
class Row:
    def total(self):
        return sum(self.cells) * RATE
row = Row()
row.cells = cells = [1, 2]
rows = (cell for cell in cells)
"""

linecache.cache["<cell 1>"] = len(CELL), None, CELL.splitlines(keepends=True), "<cell 1>"
module = types.ModuleType("__main__")
exec(compile(CELL, "<cell 1>", "exec"), vars(module))
for name, portable in ("default.zip", False), ("portable.zip", True):
    safepickle.dump_module(
        Path(__file__).with_name(name), module, exclude="rows", portable=portable
    )
