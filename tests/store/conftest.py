import asyncio
import uuid

import pytest

from poold.store.etcd.store import EtcdStore
from tests.support.etcd import EtcdCluster


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    """One member for all the tests that do it no harm."""
    cluster = EtcdCluster(tmp_path_factory.mktemp("shared"), members=1)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            runner.run(cluster.start())
            yield cluster
        finally:
            runner.run(cluster.stop())


@pytest.fixture
def prefix():
    return f"/{uuid.uuid4().hex}"


@pytest.fixture
async def connect(prefix):
    """Opens stores that share a prefix."""
    stores = []

    async def connect(endpoints, **options):
        stores.append(store := EtcdStore(endpoints, **{"prefix": prefix} | options))
        await store.open()
        return store

    yield connect
    await asyncio.gather(*(store.close() for store in stores))


@pytest.fixture
async def spawn(connect):
    """Starts tasks that are cancelled before the stores close."""
    tasks = []

    def spawn(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield spawn
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
