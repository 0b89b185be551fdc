"""The pool's metrics. Only the leader has them, so that several managers do not count anything twice."""

from collections.abc import Iterator

from poold.manager.leader import Leader
from poold.manager.manager import Manager
from poold.telemetry.metrics import Family, Labels, gauge
from poold.wire import operations as ops
from poold.wire.messages import ModelStatus, Nothing, WorkerStatus, WorkerView


async def pool_families(manager: Manager) -> list[Family]:
    leader = manager.leader
    leading = gauge("poold_manager_leader", "Whether this manager leads the pool.", (), {(): leader is not None})
    if leader is None:
        return [leading]
    return [leading, _workers((await leader.call(ops.LIST_WORKERS, Nothing())).workers), *_models(leader)]


def _workers(workers: tuple[WorkerView, ...]) -> Family:
    return gauge(
        "poold_worker_status",
        "1 for the status that a worker has.",
        ("worker", "status"),
        {(each.worker_id, status.lower()): each.status is status for each in workers for status in WorkerStatus},
    )


def _models(leader: Leader) -> Iterator[Family]:
    statuses: dict[Labels, float] = {}
    unplaced: dict[Labels, float] = {}
    for alias, record in leader.registry.models.items():
        current, _ = leader.models.status(alias, record)
        statuses |= {(alias, status.lower()): current is status for status in ModelStatus}
        unplaced[alias,] = not record.stopped and leader.controller.shortage_of(alias) is not None
    yield gauge("poold_model_status", "1 for the status that a model has.", ("model", "status"), statuses)
    yield gauge("poold_model_unplaced", "1 while a model needs an instance that has no place.", ("model",), unplaced)
