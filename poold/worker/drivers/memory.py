"""Learns what one instance's engine needs: from its log, from its sleep, and from its full cache."""

import time

from attrs import evolve

from poold.domain.errors import PoolError
from poold.domain.events import EventKind
from poold.domain.models.facts import ModelFacts
from poold.engines.base import MemoryUse
from poold.sizing.sizer import Sizer, Squeeze
from poold.worker.drivers.context import DriverContext
from poold.worker.instance.record import InstanceRecord
from poold.worker.measurements import measure

_CHECKS_BEFORE_A_WARNING = 2
_WARN_EVERY_S = 3600


class MemoryWatch:
    def __init__(self, record: InstanceRecord, context: DriverContext) -> None:
        self._record = record
        self._context = context
        self._preemptions = 0.0
        self._bad_checks = 0
        self._warned_at = -float(_WARN_EVERY_S)

    @property
    def facts(self) -> ModelFacts:
        """The model's facts, with all that has been measured by now."""
        assignment = self._record.assignment
        return self._context.measurements.add_to(assignment.facts, assignment.spec, assignment.facts)

    @property
    def sizer(self) -> Sizer | None:
        assignment = self._record.assignment
        devices = assignment.allocation.devices
        if not devices:
            return None
        device = self._context.monitor.devices[devices[0]]
        return Sizer(assignment.spec, self.facts, device, len(devices), Squeeze.NOTHING)

    async def note_start(self, use: MemoryUse) -> None:
        if (use.weights or use.tokens or use.left_for_cache is not None) and (sizer := self.sizer):
            share = sizer.device.share(use.fraction or self._record.assignment.allocation.fraction)
            await self._context.measurements.keep(sizer.spec, sizer.facts, measure(use, sizer, share))

    async def note_sleep(self, residue: dict[int, int]) -> None:
        if residue and self._record.assignment.allocation.gpus and (sizer := self.sizer):
            found = evolve(sizer.measured, residue_bytes=max(residue.values()))
            await self._context.measurements.keep(sizer.spec, sizer.facts, found)

    def would_grow(self) -> bool:
        """Whether the next start would get a larger share."""
        assignment = self._record.assignment
        try:
            resized = self._context.resize(evolve(assignment, facts=self.facts))
        except PoolError:
            return False
        return resized.fraction > assignment.allocation.fraction

    def note_preemptions(self, total: float | None) -> None:
        """One burst is normal. A count that rises from check to check means that the cache is too small."""
        self._bad_checks = self._bad_checks + 1 if (total or 0) > self._preemptions else 0
        self._preemptions = total or 0
        if self._bad_checks < _CHECKS_BEFORE_A_WARNING or time.monotonic() < self._warned_at + _WARN_EVERY_S:
            return
        self._warned_at, spec, sizer = time.monotonic(), self._record.assignment.spec, self.sizer
        given = next((name for name in ("memory_gib", "gpu_memory_utilization") if getattr(spec, name)), None)
        advice = f"Raise {given}, or set kv_cache_tokens in its place" if given else "Raise kv_cache_tokens"
        tokens = f" of {sizer.measured.cache_tokens:,} tokens" if sizer and sizer.measured.cache_tokens else ""
        what = f"keeps running out of its KV cache{tokens}, so requests are set back and computed again"
        message = f"{spec.alias} on {self._context.config().node.id} {what}. {advice}."
        self._context.events.emit(EventKind.CACHE_FULL, message, model=spec.alias)
