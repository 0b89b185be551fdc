"""The routes of `llama-server` for health and probes."""

import re
from collections.abc import Sequence
from typing import Any

import aiohttp

from poold.engines.client import EngineClient, RequestRejected, json_object
from poold.engines.control import Probe
from poold.engines.errors import EngineFailure
from poold.engines.flags import value_of

_PROBES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
}


_DECODE_CALLS = re.compile(rb"^llamacpp:n_decode_total (\S+)$", re.MULTILINE)


class LlamaCppControl(EngineClient):
    def __init__(self, task_path: str, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self._task_path = task_path

    async def version(self) -> str | None:
        try:
            return str(json_object(await self._call("GET", "/props"))["build_info"])
        except (EngineFailure, KeyError):
            return None

    async def warm_up(self) -> Probe | None:
        try:
            return await self.repeat(Probe(path=self._task_path))
        except RequestRejected:
            return None

    async def repeat(self, probe: Probe) -> Probe:
        """llama-server never drops its weights, so the answer need not be compared."""
        await self._call("POST", probe.path, json=_PROBES[probe.path])
        return probe

    async def work_done(self) -> float | None:
        try:
            return sum(map(float, _DECODE_CALLS.findall(await self._call("GET", "/metrics"))))
        except EngineFailure:
            return None


def task_path(args: Sequence[str]) -> str:
    """The inference route that a server with these flags answers."""
    if value_of(args, "--rerank", "--reranking") is not None or value_of(args, "--pooling") == "rank":
        return "/v1/rerank"
    return "/v1/completions" if value_of(args, "--embedding", "--embeddings") is None else "/v1/embeddings"
