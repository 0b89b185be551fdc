"""The `Driver` of a remote service, which is ready at once, and is sent nothing but clients' requests."""

import asyncio
import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from poold.domain.failures import EngineFailure, Retry
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.domain.models.spec import Spec
from poold.net.client.proxy import way_to
from poold.net.client.service import RemoteService
from poold.worker.drivers.engine import EngineDriver
from poold.worker.instance.driver import Spawned, Started


class RemoteDriver(EngineDriver):
    _service: RemoteService | None = None

    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        spec = self._record.assignment.spec
        assert spec.url
        self._service = RemoteService(spec, _key_of(spec), await way_to(urlsplit(spec.url)))
        await asyncio.to_thread(self.log.mark_launch, f"none, since requests go to {spec.without_secrets().url}")
        return Started(None, None)

    async def check_health(self) -> None:
        """A probe may cost money, and a restart would mend nothing."""

    async def check_progress(self) -> None:
        """As for `check_health`."""

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        self.detach()
        return await super().terminate(failure)

    def detach(self) -> None:
        if self._service:
            self._service.close()
        self._service = None

    async def relay(self, call: Call, sink: Sink) -> Answer:
        if self._service is None:
            raise NotDelivered("The model has been stopped.")
        return await self._service.relay(call, sink, self._context.config().worker.hang_timeout_s)


def _key_of(spec: Spec) -> str:
    if not spec.api_key_env:
        return spec.api_key or ""
    key = os.environ.get(spec.api_key_env, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        problem = "is not ASCII text without spaces" if key else "is not set"
        message = f"{spec.api_key_env}, which api_key_env names, {problem} in the environment of this host's poold."
        raise EngineFailure(message, Retry.NEVER)
    return key
