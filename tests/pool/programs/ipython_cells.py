"""Uses a pool from the cells of an IPython shell."""

from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "import safepickle; pool = safepickle.Pool(2)",
    "class Row:\n    def __init__(self, x): self.x = x * K",
    "K = 2\ndef make(x): return Row(x)",
    "print([(type(row) is Row, row.x) for row in pool.map(make, [1])])",
    "K = 3",
    "def make(x): return Row(x + 1)",
    "print(pool.apply(make, (1,)).x)",
    "def broken():\n    return 1 / 0  # in a cell",
    "result = pool.apply_async(broken); result.wait()",
]:
    shell.run_cell(cell, store_history=True).raise_error()
try:
    shell.user_ns["result"].get()
except ZeroDivisionError as error:
    print("# in a cell" in str(error.__cause__))
