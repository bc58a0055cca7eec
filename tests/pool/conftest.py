import textwrap

import pytest
from pool.chores import CONTEXTS, IS_POSIX
from support import run_script, write_files

from safepickle import Pool


@pytest.fixture(scope="module", params=CONTEXTS, ids=str)
def any_pool(request):
    """One pool for each start method, shared by a file's tests."""
    with Pool(2, context=request.param) as pool:
        yield pool


@pytest.fixture
def pool():
    with Pool(2) as pool:
        yield pool


@pytest.fixture(params=["fork", "forkserver"] if IS_POSIX else ["spawn"])
def program(request, tmp_path):
    """Runs a script whose `Pool` has one kind of worker. Keywords are modules beside it."""

    def run(source, **modules):
        write_files(tmp_path, {f"{name}.py": text for name, text in modules.items()})
        start = (
            "import functools, os, sys, safepickle\n"
            f"Pool = functools.partial(safepickle.Pool, context={request.param!r})\n"
        )
        return run_script(start + textwrap.dedent(source), tmp_path)

    run.is_forked = request.param == "fork"
    return run
