import gc

import pytest

from tests.support.pool import Nodes


def pytest_sessionstart():
    # The clients' libraries hold many objects, which the collector would scan again and again.
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


@pytest.fixture
async def nodes(tmp_path):
    """`await nodes(...)` starts a real poold. A traceback in its log fails the test."""
    made = Nodes(tmp_path)
    yield made
    await made.close()
