"""A page's Python examples run, in order, as one script in an empty folder."""

import importlib.util
import re

import pytest
from support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
IMPORT = re.compile(r"^(?:import|from) (\w+)", re.MULTILINE)
ISOLATED = {"pyspark", "ray"}
OPTIONAL = {"dask", "datasets", "distributed", "joblib", "loky", "numpy", "pandas", "pyarrow"}


def script_of(page):
    """Ray's and Spark's examples are left to `.ci/extended`, which gives them only loopback."""
    examples = EXAMPLE.findall(page.read_text(encoding="utf-8"))
    return "\n".join(code for code in examples if ISOLATED.isdisjoint(IMPORT.findall(code)))


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = script_of(page)
    for name in OPTIONAL.intersection(IMPORT.findall(script)):
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
    run_script(script, tmp_path, env={"HF_HOME": str(tmp_path / "hf")})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    prose = EXAMPLE.sub("", page.read_text("utf-8"))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose)
    return [(page.parent / to if to else page, anchor) for to, anchor in found]


def test_links_lead_somewhere():
    links = [link for page in PAGES for link in links_of(page)]
    assert links and [path for path, _ in links if not path.exists()] == []
    assert [(path, at) for path, at in links if at and at not in anchors_of(path)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links_of(PAGES[0])} == set()
