"""Changes the adapters of a running engine, and keeps their requests out of the way."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Call, NotDelivered
from poold.domain.models.spec import is_absolute
from poold.engines.client import model_in
from poold.engines.control import AdapterControl
from poold.launchers.base import RunningEngine
from poold.util.home import expand_home
from poold.util.tasks import ChangeSignal, within
from poold.worker.instance.record import InstanceRecord

_RECHECK_S = 0.02
# By then the engine has looked up the adapter of every request that it has been sent.
_REQUESTS_ARRIVE_S = 2


class AdapterSwitch:
    def __init__(self, record: InstanceRecord) -> None:
        self._record = record
        self._running: Counter[str] = Counter()
        self._ended = ChangeSignal()

    async def admit(self, call: Call) -> str:
        """Wait until the engine has the present form of the adapter that the call names. Return that name."""
        record = self._record
        process, name = record.engine.process, model_in(await call.options())
        while name in record.stale_adapters:
            await asyncio.sleep(_RECHECK_S)
        if record.engine.process != process:
            raise NotDelivered("The engine has exited.")
        if error := record.adapters.errors.get(name):
            raise PoolError(Code.MODEL_NOT_READY, error)
        return name

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        self._running[name] += 1
        try:
            yield
        finally:
            self._running -= Counter([name])
            self._ended.announce()

    async def change(self, control: AdapterControl, running: RunningEngine, name: str, source: str | None) -> None:
        with suppress(TimeoutError):
            await within(self._ended.until(lambda: not self._running[name]), _REQUESTS_ARRIVE_S)
        await control.unload_adapter(name)
        if source:
            if f"{name}={source}" in self._record.adapters.past:
                # The engine knows cached prefixes by name and path, and the files may have changed since then.
                await control.forget_prefixes()
            await control.load_adapter(
                name, await running.share(expand_home(source)) if is_absolute(source) else source
            )
