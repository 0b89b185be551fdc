"""Control calls to a running engine."""

from typing import Any

import aiohttp
import msgspec

from poold.engines.base import Failure


class Refused(Failure):
    """The engine answered, and does not serve that request."""


class EngineClient:
    """The part of `Control` that all engines share."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session

    async def healthy(self) -> bool:
        try:
            await self._call("GET", "/health")
        except Failure:
            return False
        return True

    async def _call(self, method: str, path: str, **options: Any) -> bytes:
        try:
            async with self._session.request(method, self._url + path, **options) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            raise Failure(f"The engine did not answer {path}: {error or type(error).__name__}.") from None
        if response.status < 300:
            return body
        kind = Refused if response.status < 500 or response.status == 501 else Failure
        raise kind(f"The engine answered {path} with {response.status}: {body[:300].decode(errors='replace')}")


def json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except ValueError:
        raise Failure(f"The engine's reply is not a JSON object: {body[:200]!r}") from None
