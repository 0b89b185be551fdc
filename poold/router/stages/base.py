"""The Stage seam."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from attrs import Factory, field, frozen

from poold.config.schema import RouterConfig
from poold.domain.inference import Answer
from poold.router.allowances.leases import Leases
from poold.router.dispatch.backends import Backends
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.dispatch.sides import Sides
from poold.router.table import RouteTable
from poold.util.tasks import Tasks
from poold.wire.operations import Peer

Handler = Callable[[Request, StageSink], Awaitable[Answer]]


@frozen(kw_only=True)
class Context:
    """What the stages of one router share. None of it needs a socket or a file."""

    config: Callable[[], RouterConfig]
    table: RouteTable
    leases: Leases
    backends: Backends
    manager: Peer
    tasks: Tasks
    sides: Sides = Factory(lambda self: Sides(self.manager, self.tasks), takes_self=True)
    stores_responses: Callable[[], bool] = lambda: False
    now: Callable[[], float] = field(factory=lambda: asyncio.get_running_loop().time)


class Stage(ABC):
    """One object serves all requests. The state of each lives in `handle`, or in the sink that it passes on."""

    def __init__(self, context: Context, below: Handler) -> None:
        self._context = context
        self._below = below

    @abstractmethod
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        """Raise `PoolError`, or ask the stages below, any number of times, with this request or a changed copy.

        A stage with nothing to do afterwards returns what `_below` returns, unawaited, which saves a coroutine.
        """
