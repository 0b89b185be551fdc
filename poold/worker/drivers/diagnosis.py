"""Finds the cause of an engine's exit in its log, and what its next start should do differently."""

from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, EngineFailure, Retry
from poold.engines.base import Engine
from poold.worker.drivers.memory import MemoryWatch
from poold.worker.instance.driver import NotRecorded
from poold.worker.instance.record import InstanceRecord


class _Corrected(EngineFailure):
    corrected = True


class Diagnosis:
    def __init__(self, record: InstanceRecord, engine: Engine, memory: MemoryWatch) -> None:
        self._record = record
        self._engine = engine
        self._memory = memory

    def may_be_the_forks_fault(self, failure: EngineFailure, text: str) -> bool:
        """Whether a start has failed for none of the causes that the engine's log is known to name."""
        found = self._engine.diagnose(text)
        is_known = found and (found.retry is not Retry.SOON or found.code is not Code.ENGINE_FAILED)
        return not (self._record.engine.serving or is_known or isinstance(failure, NotRecorded))

    async def of_exit(self, summary: str, text: str) -> EngineFailure:
        found = self._engine.diagnose(text)
        if found is None:
            last = [line[:500] for line in text.splitlines() if line.strip()][-8:]
            # poold knows none of such a server's messages, nor a container runtime's. The last is most often the cause.
            is_unknown = self._engine.is_foreign or (
                self._record.engine.process and self._record.engine.process.container
            )
            quoted = f" Its log ends: {last[-1]}" if last and is_unknown and not self._record.engine.serving else ""
            return EngineFailure(f"{summary}.{quoted}", excerpt="\n".join(last) or None)
        if self._record.engine.serving:
            # The engine had started, so its settings work, and its log may hold old errors of single requests.
            return EngineFailure(f"{summary}; its log says: {found.message}", excerpt=found.excerpt)
        remedy = self._engine.remedy_for(self._record.assignment.spec, found)
        if (use := self._engine.memory_use(text, self._record.failures.remedies)).ran_short:
            await self._memory.note_start(use)
            if self._memory.would_grow():
                message = f"{found.message} The next start gets a larger share."
                return _Corrected(message, Retry.SOON, found.code, found.excerpt)
            if self._record.assignment.allocation.cache_bytes:
                return _Corrected(f"{found.message} The next start measures its cache.", Retry.SOON, found.code)
        if remedy is None or remedy in self._record.failures.remedies.items():
            return EngineFailure(found.message, found.retry, found.code, found.excerpt)
        change = f"without {remedy[0]}" if remedy[1] == WITHOUT else f"with {' '.join(remedy)}"
        message = f"{found.message} From now on it starts {change}."
        return _Corrected(message, Retry.SOON, found.code, found.excerpt, remedy)
