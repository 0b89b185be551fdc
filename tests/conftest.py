import pytest

from tests.support.pool import Nodes


@pytest.fixture
async def nodes(tmp_path):
    """`await nodes(...)` starts a real poold. A traceback in its log fails the test."""
    made = Nodes(tmp_path)
    yield made
    await made.close()
