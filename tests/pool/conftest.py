import pytest
from pool.chores import CONTEXTS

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
