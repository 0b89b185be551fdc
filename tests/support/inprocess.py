"""A daemon inside the test's own process, for tests that reach into it."""

import asyncio
import os
from contextlib import asynccontextmanager

from poold.config.loading import load_config
from poold.config.schema import Role
from poold.daemon.daemon import Daemon, Lineage, StopMode
from tests.support.waiting import until


def daemon_for(node):
    """It has no process of its own, so it cannot restart."""
    config = load_config(str(node.config_file), {})
    return Daemon(config, frozenset(Role), dict(os.environ), None, "all", Lineage(restart=None))


@asynccontextmanager
async def running_here(node):
    """`node` gives the config, and serves as the client."""
    node.write_config()
    node.connect()
    daemon = daemon_for(node)
    running = asyncio.create_task(daemon.run())
    try:
        await until(lambda: daemon.ready.is_set() or running.done())
        yield daemon
    finally:
        daemon.stop(StopMode.WITH_ENGINES)
        await running
