"""Sends a batch line. It stays out of the loads and queues by which clients' requests are routed."""

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, NotDelivered
from poold.domain.wire.routes import Route
from poold.router.dispatch.backends import Backends
from poold.router.dispatch.job import DispatchJob
from poold.router.dispatch.request import Background

_PATIENCE_S = 60
# A daemon that runs out of room drops these first.
_LOWEST_PRIORITY = -(1 << 62)


async def send_in_background(job: DispatchJob, name: str, route: Route, how: Background, backends: Backends) -> Answer:
    """There is no second attempt and no fallback. The line's batch decides what follows a failure."""
    target = next((each for each in route.targets if each.id == how.instance), None)
    if target is None or (name != route.alias and name not in target.loras):
        raise PoolError(Code.MODEL_NOT_READY, f"That instance does not serve {name!r} now.")
    link, job.model = backends.link_to(target.worker_id), name
    result: Answer | Call = job.call_for(name, route)
    link.exchanges.add(job)
    try:
        while isinstance(call := result, Call):
            call.quiet_s, call.patience_s, call.priority = how.quiet_s, _PATIENCE_S, _LOWEST_PRIORITY
            job.begin_attempt(target, route.alias)
            result = job.refit(await job.writer.attempt(link.backend.infer(target.id, call, job)), route)
        return call
    except PoolError as error:
        if error.code is Code.INVALID_API_KEY:
            raise NotDelivered(f"The worker {target.worker_id} refuses this daemon's cluster token.") from None
        raise
    finally:
        link.exchanges.remove(job)
