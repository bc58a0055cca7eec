"""What counts in a fingerprint from outside the object: the environment, and installed files."""

import functools
import os
import sys
import types

import pytest
from support import run_script, write_files

from safepickle import fingerprint

# A computed name may mean any module of the user's, and here those would be the whole project.
LIBRARIES = sys.prefix, sys.base_prefix


def defined(source):
    module = types.ModuleType("steps")
    exec(f"import builtins, functools, os, sys\n{source}", vars(module))
    return module


@pytest.mark.parametrize(
    "source",
    [
        "obj = lambda: os.environ['SHOP_STAGE']",
        "obj = lambda a='SHOP_', b='stage': os.environ[a + str(b).upper()]",
        "def obj():\n found = os.environ\n found['SHOP_STAGE'] += '1'",
        "obj = lambda name='SHOP_STAGE': os.environ.get(name)",
        "from os import getenv as read\nNAMES = ['SHOP_STAGE']\nobj = lambda: read(NAMES[0])",
        "def obj():\n from os import environ as found\n return 'SHOP_STAGE' in found",
        "obj = lambda name: os.getenv(f'SHOP_{name}')",
        "obj = lambda name: os.getenv('{}_STAGE'.format(name))",
        "obj = lambda: os.getenv('shop_stage'.upper())",
        "obj = lambda: os.path.expandvars('${SHOP_STAGE}/orders')",
        "obj = lambda: eval('os.environ[\"SHOP_STAGE\"]')",
        "obj = functools.partial(os.getenv, 'SHOP_STAGE')",
        "obj = os.environ.get, 'SHOP_STAGE'",
    ],
)
def test_a_variable_that_is_named_counts_and_no_other(source, monkeypatch):
    obj = defined(source).obj
    keys = [fingerprint(obj)]
    for stage in "", "test", "prod":
        monkeypatch.setenv("SHOP_STAGE", stage)
        keys.append(fingerprint(obj))
    monkeypatch.setenv("UNRELATED", "1")
    assert len(set(keys)) == 4 and fingerprint(obj) == keys[-1]


@pytest.mark.parametrize(
    "use",
    [
        *("dict(os.environ)", "{**os.environ}", "os.environ.items()", "[n for n in os.environ]"),
        *("os.environ | {}", "[*os.environ]", "f'{os.environ}'", "max(os.environ, key=len)"),
        "found = os.environ; return sorted(found)",
        "from os import environ as found; return sorted(found)",
    ],
)
def test_code_that_lists_the_environment_counts_all_of_it(use, monkeypatch):
    obj = defined(f"def obj(): {use}").obj
    before = fingerprint(obj)
    monkeypatch.setenv("UNRELATED", "1")
    assert fingerprint(obj) != before


def test_a_name_alone_reads_no_variable(monkeypatch):
    obj = defined("obj = lambda: os.path.join('SHOP_STAGE')").obj
    before = fingerprint(obj)
    monkeypatch.setenv("SHOP_STAGE", "1")
    assert fingerprint(obj) == before


@pytest.mark.parametrize(
    "source",
    [
        "TOOLS = {'run': eval}\nobj = lambda: TOOLS['run']('RATE')",
        "obj = lambda run=eval: run('RATE')",
        "run = functools.partial(eval)\nobj = lambda: run('RATE')",
        "obj = lambda: getattr(builtins, 'eval')('RATE')",
        "obj = lambda: __builtins__['eval']('RATE')",
        "class Job:\n def run(self): return self.find()['RATE']\nobj = Job()\nobj.find = globals",
        "obj = lambda table=sys.modules: table['steps'].RATE",
        "FIND = [sys.modules.get]\nobj = lambda: FIND[0](__name__).RATE",
        "obj = lambda: getattr(sys, 'modules')['steps'].RATE",
    ],
)
def test_eval_and_the_table_of_modules_count_wherever_they_are_held(source, monkeypatch):
    module = defined(f"RATE = 1\n{source}")
    monkeypatch.setitem(sys.modules, "steps", module)
    monkeypatch.setattr(sys, "path", [p for p in sys.path if p.startswith(LIBRARIES)])
    before = fingerprint(module.obj)
    assert fingerprint(module.obj) == before
    module.RATE = 2
    assert fingerprint(module.obj) != before


def test_a_function_or_setting_that_was_put_into_a_package_counts(monkeypatch):
    key = functools.partial(fingerprint, defined("import pytest\nobj = lambda: pytest.extra").obj)
    keys = [key()]
    for value in 1, 2, lambda: 1, lambda: 2:
        monkeypatch.setattr(pytest, "extra", value, raising=False)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_package_counts_by_its_files_and_requirements(tmp_path):
    script = """
        import sys; sys.path.append("site-packages")
        import safepickle, shop
        print(safepickle.fingerprint(shop.price))
    """

    def key_after(files):
        write_files(tmp_path / "site-packages", files)
        return run_script(script, tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})

    source, record = "def price(): return 1\n", "shop-1.dist-info/RECORD"
    rows = "shop.py,sha256=a,22\nprices.csv,sha256={},1\n../../bin/shop,sha256={},1\n"
    keys = [
        key_after(
            {
                "shop.py": source,
                "shop-1.dist-info/METADATA": "Version: 1\nRequires-Dist: Tax-Rules>=1\n",
                record: rows.format("a", "a"),
            }
        )
    ]
    assert key_after({record: rows.format("a", "other")}) == keys[0]
    keys.append(key_after({record: rows.format("b", "a")}))
    keys.append(key_after({"tax_rules-2.dist-info/METADATA": "Version: 2\n"}))
    os.utime(tmp_path / "site-packages" / record, (0, 0))
    keys.append(key_after({"shop.py": source.replace("1", "2")}))
    assert len(set(keys)) == len(keys)
