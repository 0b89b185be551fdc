"""A daemon inside the test's own process, for tests that reach into it."""

import asyncio
import os
from contextlib import asynccontextmanager

from poold.config.loading import load_config
from poold.config.schema import Role
from poold.daemon.daemon import Daemon, StopMode
from tests.support.waiting import until


@asynccontextmanager
async def running_here(node):
    """`node` gives the config, and serves as the client."""
    node.write_config()
    node.connect()
    daemon = Daemon(load_config(str(node.config_file), {}), frozenset(Role), dict(os.environ))
    running = asyncio.create_task(daemon.run())
    try:
        await until(lambda: daemon.ready.is_set() or running.done())
        yield daemon
    finally:
        daemon.stop(StopMode.WITH_ENGINES)
        await running
