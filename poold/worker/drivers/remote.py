"""The `Driver` of a remote service, which is ready at once, and is sent nothing but clients' requests."""

import asyncio
import ssl
from collections.abc import Callable

from poold.domain.failures import EngineFailure
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.net.client.service import RemoteService
from poold.worker.drivers.engine import EngineDriver
from poold.worker.instance.driver import Spawned, Started


class RemoteDriver(EngineDriver):
    _service: RemoteService | None = None

    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        spec = self._record.assignment.spec
        assert spec.url
        tls = await asyncio.to_thread(ssl.create_default_context) if spec.url.startswith("https:") else None
        self._service = RemoteService(spec.alias, spec.url, spec.api_key, tls)
        await asyncio.to_thread(self.log.mark_launch, f"none, since requests go to {spec.url}")
        return Started(None, None)

    async def check_health(self) -> None:
        """A probe may cost money, and a restart would mend nothing."""

    async def check_progress(self) -> None:
        """As for `check_health`."""

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        self.detach()
        return failure

    def detach(self) -> None:
        if self._service:
            self._service.close()
        self._service = None

    async def relay(self, call: Call, sink: Sink) -> Answer:
        if self._service is None:
            raise NotDelivered("The model has been stopped.")
        return await self._service.relay(call, sink)
