"""A class statement is read from its file only while that holds the text that ran."""

import pytest
from support import run_python, write_files

PLUGINS = """
KNOWN = {}
class ByAttribute:
    def __init_subclass__(cls):
        KNOWN[cls.name] = cls
class ByKeyword:
    def __init_subclass__(cls, name="default"):
        KNOWN[name] = cls
"""
DUMP = """
file = pathlib.Path(sys.modules[Reader.__module__].__file__)
file.write_text(file.read_text().replace({edit}))
import safepickle
try:
    pathlib.Path("payload").write_bytes(safepickle.dumps(Reader, by_value=["readers"]))
except safepickle.UnpicklableError as error:
    print(error)
"""
LOAD = "import pickle, plugins; pickle.load(open('payload', 'rb')); print(*plugins.KNOWN)"
BY_KEYWORD = "class Reader(plugins.ByKeyword, name='csv'): pass"


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize(
    ("statement", "edit", "wanted"),
    [
        ("class Reader(plugins.ByAttribute): name = 'csv'", ("csv", "tsv"), "csv"),
        (BY_KEYWORD, None, "csv"),
        (BY_KEYWORD, ("csv", "tsv"), "was written after"),
        (BY_KEYWORD, (", name='csv'", ""), "was written after"),
        (BY_KEYWORD, ("class Reader", "class Other"), "was written after"),
        (BY_KEYWORD.replace("'csv'", "str('csv')"), None, "name is no literal"),
        (BY_KEYWORD.replace("name='csv'", "**{'name': 'csv'}"), None, "is no literal"),
        (f"{BY_KEYWORD.replace('csv', 'tsv')}\n{BY_KEYWORD}", None, "two classes"),
    ],
)
def test_hooks_get_what_ran_or_the_class_is_refused(statement, edit, wanted, in_module, tmp_path):
    statement = f"import plugins\n{statement}\n"
    # The script imports safepickle only after the edit, which its running code still shows.
    start = "import safepickle\nfrom readers import Reader\n" if in_module else statement
    dump = DUMP.format(edit=f"*{edit}")
    if edit is None:
        dump = dump[dump.index("import safepickle") :]
    script = f"import pathlib, sys\n{start}{dump}"
    write_files(tmp_path, {"plugins.py": PLUGINS, "readers.py": statement, "script.py": script})

    refusal = run_python("script.py", cwd=tmp_path).stdout

    if wanted == "csv":
        assert (refusal, run_python("-c", LOAD, cwd=tmp_path).stdout) == ("", "csv\n")
    else:
        assert wanted in refusal
