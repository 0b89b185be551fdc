"""Control calls to a running engine."""

from typing import Any

import aiohttp
import msgspec

from poold.domain.errors import shortage
from poold.domain.failures import EngineFailure
from poold.engines.control import Probe
from poold.util.errors import is_shortage


class ErrorStatus(EngineFailure):
    """The engine is alive, and answered with an error."""


class RequestRejected(ErrorStatus):
    """The engine answered that it does not serve this request."""


class EngineClient:
    """A `Control` that needs only `GET /health`. An engine with more to offer extends it."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session
        self.why_unhealthy = ""

    async def healthy(self) -> bool:
        try:
            await self._check_health()
        except EngineFailure as failure:
            self.why_unhealthy = failure.message
            return False
        return True

    async def _check_health(self) -> None:
        await self._call("GET", "/health")

    async def version(self) -> str | None:
        return None

    async def context(self) -> int | None:
        return None

    async def slots(self) -> int | None:
        return None

    async def warm_up(self) -> Probe | None:
        return None

    async def first_answer(self) -> Probe | None:
        return await self.warm_up()

    async def repeat(self, probe: Probe) -> Probe:
        return probe

    async def work_done(self) -> float | None:
        return None

    async def tokens_generated(self) -> float | None:
        return None

    async def preemptions(self) -> float | None:
        return None

    async def _call(self, method: str, path: str, **options: Any) -> bytes:
        if self._session.closed:
            raise EngineFailure("The engine has exited.")
        try:
            async with self._session.request(method, self._url + path, allow_redirects=False, **options) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            if is_shortage(error):
                raise shortage(error) from None
            raise EngineFailure(f"The engine did not answer {path}: {error or type(error).__name__}.") from None
        if response.status < 300:
            return body
        kind = RequestRejected if response.status < 500 or response.status == 501 else ErrorStatus
        raise kind(f"The engine answered {path} with {response.status}: {body[:300].decode(errors='replace')}")


def json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except ValueError:
        raise EngineFailure(f"The engine's reply is not a JSON object: {body[:200]!r}") from None


class _Named(msgspec.Struct):
    model: str = ""


def model_in(body: bytes) -> str:
    """The model that a request names, or "" if it is no JSON."""
    try:
        return msgspec.json.decode(body, type=_Named).model
    except (ValueError, RecursionError):
        return ""
