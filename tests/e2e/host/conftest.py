import pytest


@pytest.fixture
async def host(nodes):
    """Starts daemons on simulated GPUs, whose fake engines must have seen nothing go wrong by the end."""

    async def start(gpus=(24,), *, worker=None, **options):
        return await nodes(worker={"simulated_gpus": list(gpus)} | (worker or {}), **options)

    yield start
    assert [node.violations() for node in nodes.all if node.violations()] == []
