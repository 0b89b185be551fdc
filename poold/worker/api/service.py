"""The worker's operations."""

import asyncio
from collections.abc import Callable
from functools import partial

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.failures import EngineFailure, Retry
from poold.domain.gpus import label
from poold.domain.models.facts import ModelFacts
from poold.domain.models.weights import WeightsRemoval
from poold.models.host import HostReport
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.access.roles import CALLER, POOLD, acting_as
from poold.wire.daemons import CrashPardon, TokenEstimate, TokenQuery
from poold.wire.fleet import ClearRequest, NewestCommit, PullCancel, WeightsList
from poold.wire.groups import MemberOrder, MemberState
from poold.wire.joining.rights import beyond_its_rights
from poold.wire.views import OldLogQuery
from poold.worker.drivers.engine import driver_of
from poold.worker.instance.instance import Instance
from poold.worker.instance.logs import EngineLog
from poold.worker.views import why_not_reached
from poold.worker.worker import Worker


def _problem_with_files(failure: EngineFailure) -> PoolError:
    """No engine was started, so this is not reported as an engine's failure."""
    return PoolError(Code.MODEL_NOT_READY if failure.retry is Retry.SOON else Code.MODEL_NOT_FOUND, failure.message)


class WorkerService(ops.Service):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._supervisor = worker.supervisor
        self.on(ops.WORKER_HEALTH, self._health)
        self.on(ops.WORKER_INFO, self._info)
        self.on(ops.START_INSTANCE, self._start)
        self.on(ops.INSTANCE_STATUS, self._status)
        self.on(ops.STOP_INSTANCE, self._stop)
        self.on(ops.SLEEP_INSTANCE, self._sleep)
        self.on(ops.WAKE_INSTANCE, self._wake)
        self.on(ops.INSTANCE_LOGS, self._logs)
        self.on(ops.OLD_LOGS, self._old_logs)
        self.on(ops.INSPECT_MODEL, self._inspect)
        self.on(ops.GIVE_ORDERS, worker.take_orders)
        self.on(ops.PARDON_CRASH, self._pardon)
        self.on(ops.ESTIMATE_TOKENS, self._estimate_tokens)
        self.on(ops.LEAD_MEMBER, self._follow)
        self.on(ops.CLEAR_GPUS, self._clear_gpus)
        self.on(ops.HELD_WEIGHTS, self._held_weights)
        self.on(ops.FETCH_WEIGHTS, self._fetch_weights)
        self.on(ops.END_FETCH, self._end_fetch)
        self.on(ops.OFFER_WEIGHTS, worker.offers.offer)
        self.on(ops.NEWEST_COMMIT, self._newest_commit)
        self.on(ops.DROP_WEIGHTS, self._drop_weights)

    async def _health(self, _: m.Nothing) -> m.WorkerHealth:
        return m.WorkerHealth(
            worker_id=self._worker.config.node.id,
            gpu_info=self._worker.monitor.in_service,
            instances_count=len(self._supervisor.instances),
        )

    async def _info(self, _: m.Nothing) -> HostReport:
        return self._worker.report()

    async def _inspect(self, spec: ModelSpec) -> ModelFacts:
        try:
            return await self._worker.inspect(spec)
        except EngineFailure as failure:
            raise _problem_with_files(failure) from None

    async def _start(self, spec: ModelSpec) -> m.StartReply:
        return m.StartReply(instance=self._report(await self._worker.start_instance(spec)))

    async def _status(self, request: m.ByAlias) -> InstanceReport:
        return self._report(self._supervisor.find(request.alias))

    async def _stop(self, request: m.ByAlias) -> m.Done:
        instance = self._supervisor.find(request.alias)
        await self._supervisor.stop(instance)
        return m.Done(message=f"{instance.spec.alias} has stopped.")

    async def _wake(self, request: m.ByAlias) -> m.Done:
        instance = self._supervisor.find(request.alias)
        await self._supervisor.wake(instance)
        return m.Done(message=f"{instance.spec.alias} is awake.")

    async def _sleep(self, request: m.SleepRequest) -> m.SleepReply:
        instance = self._supervisor.find(request.alias)
        level = await self._supervisor.sleep(instance, request.wanted)
        why = why_not_reached(self._supervisor.scheduler.policy_of(instance), request.wanted, level)
        message = f"{instance.spec.alias} is {level.in_words}{why}."
        return m.SleepReply(message=message, level=level, level_name=level.name)

    async def _follow(self, order: MemberOrder) -> MemberState:
        member = self._supervisor.find(order.alias).record.assignment.member
        if (host := CALLER.get().host) and not (member and member.worker_of(0) == host):
            raise beyond_its_rights(host, "lead an instance of which it is not rank 0")
        with acting_as(POOLD):
            return await self._supervisor.follow(order)

    async def _pardon(self, request: CrashPardon) -> m.Done:
        self._supervisor.find(request.alias).pardon(request.crash)
        return m.Done()

    async def _estimate_tokens(self, query: TokenQuery) -> TokenEstimate:
        driver = driver_of(self._supervisor.find(query.alias))
        return TokenEstimate(await driver.estimate_tokens(query.ran_s))

    async def _logs(self, query: m.LogQuery) -> m.LogPage:
        instance = self._supervisor.find(query.alias)
        return await self._page(driver_of(instance).log, instance.id, query, instance.spec.hide_secrets)

    async def _old_logs(self, query: OldLogQuery) -> m.LogPage:
        log = EngineLog(self._worker.config.state_dir / "logs", query.model, query.instance)
        return await self._page(log, query.instance, query, str)

    async def _page(
        self, log: EngineLog, instance_id: str, query: m.LogQuery | OldLogQuery, hide: Callable[[str], str]
    ) -> m.LogPage:
        offset = int(query.cursor) if query.cursor.isdecimal() and len(query.cursor) < 19 else None
        lines, end = await asyncio.to_thread(log.lines, query.lines, offset)
        worker_id = self._worker.config.node.id
        return m.LogPage(
            lines=tuple(m.LogLine(instance=instance_id, worker_id=worker_id, text=hide(line)) for line in lines),
            cursor=str(end),
        )

    async def _clear_gpus(self, request: ClearRequest) -> m.Done:
        monitor, host = self._worker.monitor, self._worker.config.node.id
        gpus = set(request.gpu_id or map(int, monitor.gpu_faults))
        if unknown := gpus - monitor.devices.keys() - monitor.out_of_service.keys():
            raise invalid(f"{host} has no {label(unknown)}.", "gpu_id")
        await monitor.clear(gpus)
        if lasting := [why for index, why in monitor.out_of_service.items() if index in gpus]:
            raise invalid(f"This is no error that can be cleared: {' '.join(lasting)}", "gpu_id")
        return m.Done(message=f"{host} uses {label(gpus)} again." if gpus else f"{host} has no GPU out of service.")

    async def _held_weights(self, _: m.Nothing) -> WeightsList:
        return WeightsList(weights=await self._worker.weights.held())

    async def _fetch_weights(self, spec: ModelSpec) -> WeightsList:
        return WeightsList(weights=(self._worker.weights.pulls.begin(spec, partial(self._worker.supply.pull, spec)),))

    async def _end_fetch(self, request: PullCancel) -> WeightsList:
        return WeightsList(weights=await self._worker.weights.pulls.cancel(request.source))

    async def _newest_commit(self, spec: ModelSpec) -> NewestCommit:
        try:
            return NewestCommit(await self._worker.weights.newest_commit(spec))
        except EngineFailure as failure:
            raise _problem_with_files(failure) from None

    async def _drop_weights(self, removal: WeightsRemoval) -> WeightsList:
        return WeightsList(weights=await self._worker.weights.remove(removal))

    def _report(self, instance: Instance) -> InstanceReport:
        return next(each for each in self._supervisor.reports().values() if each.id == instance.id)
