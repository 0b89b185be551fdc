"""vLLM's HTTP routes for health, probes and sleep."""

import io
import re
import secrets
import wave
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import aiohttp
from attrs import evolve

from poold.domain.failures import EngineFailure
from poold.domain.models.level import Level
from poold.engines.client import EngineClient, RequestRejected, json_object
from poold.engines.control import Probe
from poold.engines.vllm.names import Metric, Url, WorkerMethod

_PROMPT = "The first three planets are"
_GREEDY = {"max_tokens": 6, "temperature": 0}

# In the order tried. An engine refuses the routes that do not suit its model.
_PROBES: dict[str, dict[str, Any]] = {
    Url.CHAT: {"messages": [{"role": "user", "content": _PROMPT}], **_GREEDY},
    Url.EMBEDDINGS: {"input": _PROMPT},
    Url.RERANK: {"query": _PROMPT, "documents": ["Mercury, Venus and Earth.", "A recipe for soup."]},
    Url.CLASSIFY: {"input": _PROMPT},
    Url.TRANSCRIPTIONS: {},
    Url.COMPLETIONS: {"prompt": _PROMPT, "logprobs": 3, **_GREEDY},
}
TASKS: dict[str, str] = {
    Url.CHAT: "chat",
    Url.EMBEDDINGS: "embeddings",
    Url.RERANK: "rerank",
    Url.TRANSCRIPTIONS: "transcription",
}
"""What a model does, by the route of its warm-up."""
# The largest gap in log probability that rounding in another kernel may close.
_NEAR_TIE = 0.5
_COUNTERS = re.compile(rb"^(%b)(?:\{.*\})? (\S+)$" % "|".join(Metric).encode(), re.MULTILINE)


class VllmControl(EngineClient):
    def __init__(self, model: str, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self._model = model

    async def version(self) -> str | None:
        try:
            return str(json_object(await self._call("GET", Url.VERSION))["version"])
        except (EngineFailure, KeyError):
            return None

    async def context(self) -> int | None:
        with suppress(EngineFailure, LookupError, TypeError):
            return int(json_object(await self._call("GET", Url.MODELS))["data"][0]["max_model_len"])
        return None

    async def warm_up(self) -> Probe | None:
        for path in _PROBES:
            try:
                first = await self.repeat(Probe(path=path))
            except RequestRejected:
                continue
            if path == Url.CHAT:
                # A chat template can hold today's date, which would change the answer at midnight.
                with suppress(RequestRejected):
                    first = await self.repeat(Probe(path=Url.COMPLETIONS))
            # If the answer varies between two calls, comparing it would make every wake look broken.
            steady = first.comparable and first.matches(await self.repeat(first))
            return evolve(first if steady else Probe(path=first.path), warm_up_path=path)
        return None

    async def first_answer(self) -> Probe | None:
        # A text model's full warm-up takes three requests, and its log probabilities make vLLM compile a kernel.
        for path in (Url.CHAT, Url.COMPLETIONS):
            with suppress(RequestRejected):
                request = {"model": self._model, **_PROBES[path], "max_tokens": 1, "logprobs": None}
                await self._call("POST", path, headers=_probe_headers(), json=request)
                return Probe(path=path, provisional=True)
        return await self.warm_up()

    async def repeat(self, probe: Probe) -> Probe:
        headers = _probe_headers()
        if probe.path == Url.TRANSCRIPTIONS:
            # The transcript of silence is arbitrary, so this probe shows only that the engine answers.
            await self._call("POST", probe.path, headers=headers, data=self._silence())
            return Probe(path=probe.path)
        request = {"model": self._model, **_PROBES[probe.path]}
        reply = json_object(await self._call("POST", probe.path, headers=headers, json=request))
        if choices := reply.get("choices"):
            said = choices[0].get("message") or choices[0]
            text = "".join(said.get(key) or "" for key in ("reasoning", "reasoning_content", "content", "text"))
            return Probe(path=probe.path, text=text, near_ties=tuple(_near_ties(choices[0].get("logprobs") or {})))
        return Probe(path=probe.path, vector=tuple(_floats(reply.get("data") or reply.get("results"))))

    async def work_done(self) -> float | None:
        return await self._sum_of(Metric.GENERATION_TOKENS, Metric.PROMPT_TOKENS)

    async def tokens_generated(self) -> float | None:
        return await self._sum_of(Metric.GENERATION_TOKENS)

    async def preemptions(self) -> float | None:
        return await self._sum_of(Metric.PREEMPTIONS)

    async def requests_in_flight(self) -> float | None:
        return await self._sum_of(Metric.RUNNING, Metric.WAITING)

    async def _sum_of(self, *kinds: Metric) -> float | None:
        try:
            counters = _COUNTERS.findall(await self._call("GET", Url.METRICS))
        except EngineFailure:
            return None
        return sum(float(value) for kind, value in counters if kind.decode() in kinds) if counters else None

    async def sleep(self, level: Level) -> None:
        await self._call("POST", Url.SLEEP.format(level=level.value))

    async def pause(self, level: Level) -> None:
        await self._call("POST", Url.SLEEP_KEEPING_REQUESTS.format(level=level.value))

    async def wake(self, level: Level) -> None:
        if level is Level.SLEEP_1:
            await self._call("POST", Url.WAKE_UP)
            return
        # A plain wake from level 2 would succeed without the weights, and the engine would answer garbage.
        await self._call("POST", Url.WAKE_WEIGHTS)
        await self._call("POST", Url.COLLECTIVE_RPC, json={"method": WorkerMethod.RELOAD_WEIGHTS})
        await self._call("POST", Url.WAKE_CACHE)
        await self._call("POST", Url.RESET_PREFIX_CACHE)

    async def is_sleeping(self) -> bool:
        return bool(json_object(await self._call("GET", Url.IS_SLEEPING)).get("is_sleeping"))

    async def load_adapter(self, name: str, source: str) -> None:
        # With load_inplace, requests in flight would go on with the new weights.
        await self._call("POST", Url.LOAD_ADAPTER, json={"lora_name": name, "lora_path": source})

    async def unload_adapter(self, name: str) -> None:
        with suppress(RequestRejected):
            await self._call("POST", Url.UNLOAD_ADAPTER, json={"lora_name": name})

    async def forget_prefixes(self) -> None:
        await self._call("POST", Url.RESET_ALL_PREFIXES)

    def _silence(self) -> aiohttp.FormData:
        sound = io.BytesIO()
        with wave.open(sound, "wb") as writer:
            writer.setparams((1, 2, 16_000, 0, "NONE", ""))
            writer.writeframes(bytes(16_000))
        form = aiohttp.FormData({"model": self._model, "language": "en", "max_completion_tokens": "4"})
        form.add_field("file", sound.getvalue(), filename="silence.wav", content_type="audio/wav")
        return form


def _probe_headers() -> dict[str, str]:
    return {"X-Request-Id": f"poold-probe-{secrets.token_hex(6)}"}


def _near_ties(logprobs: dict[str, Any]) -> Iterator[str]:
    said = ""
    for token, rivals in zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False):
        for rival, logprob in (rivals or {}).items():
            if rival and rival != token and max(rivals.values()) - logprob <= _NEAR_TIE:
                yield said + rival
        said += token


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _floats(inner)
