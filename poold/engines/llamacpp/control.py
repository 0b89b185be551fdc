"""The routes of `llama-server` for health, probes and counts of tokens."""

import asyncio
import re
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp

from poold.domain.failures import EngineFailure
from poold.engines.client import EngineClient, RequestRejected, json_object
from poold.engines.control import Probe

_PROBES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
}
_BUSY_CHECK_S = 0.5


class Properties(NamedTuple):
    context: int
    """That of one slot."""
    slots: int
    template_bytes: int


class LlamaCppControl(EngineClient):
    def __init__(self, task_path: str, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self._task_path = task_path

    async def version(self) -> str | None:
        try:
            return str(json_object(await self._call("GET", "/props"))["build_info"])
        except (EngineFailure, KeyError):
            return None

    async def properties(self) -> Properties:
        found = json_object(await self._call("GET", "/props"))
        try:
            context, slots = int(found["default_generation_settings"]["n_ctx"]), int(found["total_slots"])
        except (KeyError, TypeError, ValueError):
            raise EngineFailure("llama-server's /props gives no context or no slots.") from None
        return Properties(context, slots, len(str(found.get("chat_template", "")).encode()))

    async def context(self) -> int | None:
        with suppress(EngineFailure):
            return (await self.properties()).context
        return None

    async def slots(self) -> int | None:
        with suppress(EngineFailure):
            return (await self.properties()).slots
        return None

    async def apply_template(self, chat: dict[str, Any]) -> str:
        return str(json_object(await self._call("POST", "/apply-template", json=chat))["prompt"])

    async def tokenize(self, prompt: object) -> list[int]:
        reply = await self._call("POST", "/tokenize", json={"content": prompt, "add_special": True})
        return list(json_object(reply)["tokens"])

    async def count_message_tokens(self, request: dict[str, Any]) -> int:
        return int(json_object(await self._call("POST", "/v1/messages/count_tokens", json=request))["input_tokens"])

    async def overwrite(self, slot: int) -> None:
        """The route that erases a slot would need a folder for saved slots."""
        await self._call(
            "POST", self._task_path, json=_PROBES[self._task_path] | {"id_slot": slot, "cache_prompt": False}
        )

    async def requests_in_flight(self) -> float:
        return await self._metric("requests_processing") or 0

    async def warm_up(self) -> Probe | None:
        try:
            return await self.repeat(Probe(path=self._task_path))
        except RequestRejected:
            return None

    async def repeat(self, probe: Probe) -> Probe:
        """llama-server never drops its weights, so the answer need not be compared."""
        # A probe could overfill the cache of the requests that run, and their progress proves as much.
        before = await self.work_done()
        while await self.requests_in_flight():
            await asyncio.sleep(_BUSY_CHECK_S)
            if await self.work_done() != before:
                return probe
        await self._call("POST", probe.path, json=_PROBES[probe.path])
        return probe

    async def work_done(self) -> float | None:
        return await self._metric("n_decode_total")

    async def _metric(self, name: str) -> float | None:
        try:
            page = await self._call("GET", "/metrics")
        except EngineFailure:
            return None
        return sum(map(float, re.findall(rb"^llamacpp:%b (\S+)$" % name.encode(), page, re.MULTILINE)))
