"""A page's Python examples run, in order, as one script in an empty folder."""

import importlib.util
import re

import pytest
from support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
IMPORT = re.compile(r"^(?:import|from) (\w+)", re.MULTILINE)
OPTIONAL = {"dask", "datasets", "distributed", "joblib", "loky", "numpy", "pandas", "pyarrow"}


def script_of(page):
    return "\n".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = script_of(page)
    for name in OPTIONAL.intersection(IMPORT.findall(script)):
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
    run_script(script, tmp_path, env={"HF_HOME": str(tmp_path / "hf")})


def test_links_lead_somewhere():
    link = re.compile(r"\]\((?!https?:)([^)#]+)")
    links = [page.parent / to for page in PAGES for to in link.findall(page.read_text("utf-8"))]
    assert links and [path for path in links if not path.exists()] == []
