from contextlib import closing

from poold.domain.errors import Code, PoolError
from poold.domain.models.level import Level
from tests.support.simulated.virtual import VirtualHost


def test_a_revoked_lease_ends_its_request_and_passes_the_slot_on():
    with closing(VirtualHost()) as host:
        slots = host.add("m", 4, capacity=1).slots
        host.use("m")
        began = host.supervisor.now()
        endless, behind = host.request("m", 9999, key="greedy", priority=3), host.request("m")
        host.advance(5)
        [lease] = slots.held
        assert (lease.key, lease.priority, lease.since) == ("greedy", 3, began)

        error = PoolError(Code.WORKER_BUSY, "Make way.")
        host.do(lambda: lease.revoke(error))

        assert host.finish(endless, behind) == [error, 5]
        assert not slots.held and not host.engines["m"].requests


def test_a_background_lease_takes_no_slot_but_delays_a_sleep():
    with closing(VirtualHost()) as host:
        instance = host.add("m", 4, capacity=1)
        host.use("m")
        lease = instance.slots.acquire_background()
        assert host.use("m") == [0]

        host.do(lambda: instance.ask(Level.SLEEP_1))
        host.advance(30)
        assert host.levels() == {"m": "ACTIVE"}

        host.do(lease.release)
        host.advance(5)
        assert host.levels() == {"m": "SLEEP_1"}
