"""A virtual pool whose routers report usage to a manager, lease shares from it, and can be killed."""

from pathlib import Path
from types import SimpleNamespace

from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.domain.access import KeyView
from poold.domain.errors import Code, PoolError
from poold.manager.api.spending import Spending
from poold.manager.cluster.shares import Shares
from poold.router.pipeline import STAGES
from poold.router.usage import UsageMeter
from poold.wire import operations as ops
from poold.wire.routes import Policy
from tests.support.simulated.virtual_pool import VirtualPool, VirtualRouter


class Disk:
    """The files of a router's usage."""

    def __init__(self):
        self.files, self.written = {}, 0

    async def read_or_set_aside(self, path, cls):
        return codec.from_json(self.files[path], cls) if path in self.files else None

    async def list(self, *_):
        return ()

    async def write(self, path, value, essential):
        self.files[path] = codec.to_json(value)
        self.written += len(self.files[path])


class Manager:
    """The real sums and shares, over a list in place of the store."""

    def __init__(self):
        self.rows, self.policy, self.is_up, self.cut_off, self._seen = [], Policy(), True, set(), set()
        self.restart()

    def restart(self):
        self.spending = Spending(None, SimpleNamespace(emit=lambda *_: None))
        self.spending.set_quotas(self.policy.allowances)
        self.spending.add(self.rows)
        self.shares, self.is_up = Shares(self.spending), True

    def add(self, rows):
        self.rows += rows
        self.spending.add(rows)

    async def call(self, operation, request):
        if not self.is_up or request.router in self.cut_off:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "No manager answers.")
        request = codec.from_json(codec.to_json(request), operation.request)
        if operation is ops.LEASE_SHARES:
            return codec.from_json(codec.to_json(await self.shares.lease(request)), operation.reply)
        if request.id not in self._seen:
            self._seen.add(request.id)
            self.add(request.rows)
        return None


class MeteredPool(VirtualPool):
    def __init__(self, routers):
        super().__init__(routers, max_queue=1000)
        self.manager = self.host.do(Manager)
        self.disks = [Disk() for _ in range(routers)]
        for place in range(routers):
            self._start(place)
        self.host.advance(3)

    def key(self, name, **fields):
        policy, key = self.manager.policy, KeyView(name=name, **fields)
        self.publish(keys=policy.keys | {name: key}, teams=policy.teams)
        return key

    def publish(self, **fields):
        self.manager.policy = Policy(**fields)
        self.manager.spending.set_quotas(self.manager.policy.allowances)
        self.set_policy(**fields)

    def kill(self, place):
        router = self.routers[place]
        router.usage = None
        for client in self.clients:
            if client.router is router:
                client.task.cancel()
        self.host.advance(0)
        self.host.loop.create_task(router.tasks.close())
        self.host.advance(0)

    def restart(self, place):
        self.kill(place)
        table = self.routers[place].table
        self.routers[place] = router = self.host.do(lambda: VirtualRouter(self, RouterConfig(), STAGES, place))
        self.host.do(lambda: router.table.apply(table.whole()))
        self._start(place)

    def _start(self, place):
        router = self.routers[place]

        async def run():
            router.usage = usage = UsageMeter(
                router.name,
                self.manager,
                self.disks[place],
                Path("usage.json"),
                router.leases,
                router.accounting.running,
                router.tasks,
            )
            await usage.load()
            await usage.lease()
            await usage.report()

        self.host.do(lambda: router.tasks.spawn(run()))
        self.host.advance(0)
