"""Generates one text twice, and has the engine pause in the middle of the second run."""

import json
import time
from collections.abc import Sequence

from attrs import frozen

from poold.domain.endpoints import COMPLETIONS
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Call, Event, Sink
from poold.wire.verification import CheckResult
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.supervisor import Supervisor

# The first of these that takes long enough for a pause to fall inside it is used.
_LENGTHS = (24, 96, 384, 1536, 6144)
_LONG_ENOUGH_S = 0.5


@frozen
class _Generated:
    pieces: list[str]
    pause_at: int | None
    """How many pieces had come when the engine went to sleep."""
    seconds: float


class _Collector(Sink):
    def __init__(self, instance: Instance, *, pausing: bool) -> None:
        self.pieces: list[str] = []
        self.pause_at: int | None = None
        self._instance = instance
        self._pausing = pausing
        self._awake_since = instance.turn.awake_since

    def write(self, events: Sequence[Event]) -> None:
        instance = self._instance
        if self._pausing:
            self._pausing = False
            instance.pause()
        has_slept = instance.phase is Phase.WAKING or instance.turn.awake_since != self._awake_since
        if has_slept and self.pause_at is None:
            self.pause_at = len(self.pieces)
        self.pieces += [event.text for event in events if event.text]


async def try_pause(supervisor: Supervisor, instance: Instance) -> tuple[CheckResult, str]:
    """Raises `PoolError` if a request fails."""
    context = instance.record.assignment.allocation.max_model_len or instance.record.assignment.facts.context
    lengths = [each for each in _LENGTHS if context <= 0 or each < context * 0.9] or _LENGTHS[:1]
    for tokens in lengths:
        plain = await _generate(supervisor, instance, tokens, pausing=False)
        if plain.seconds >= _LONG_ENOUGH_S:
            break
    paused = await _generate(supervisor, instance, tokens, pausing=True)
    if paused.pause_at is None:
        return CheckResult.NOT_CHECKED, "The request ended before the engine slept."
    if "".join(paused.pieces) == "".join(plain.pieces):
        return CheckResult.OK, "A paused request ended with the text of an undisturbed one."
    if not "".join(plain.pieces).startswith("".join(paused.pieces[: paused.pause_at])):
        return CheckResult.NOT_CHECKED, "The paused request ended, but this model does not repeat its text in any case."
    if not "".join(plain.pieces).startswith("".join(paused.pieces[: paused.pause_at + 1])):
        return CheckResult.FAILED, "The text changed at the pause. If it does so again, set pause_after_s = 0."
    return CheckResult.OK, "A paused request went on with the same text, and later took another turn, as rounding can."


async def _generate(supervisor: Supervisor, instance: Instance, tokens: int, *, pausing: bool) -> _Generated:
    request = {"model": instance.spec.alias, "prompt": "1, 2, 3, 4, 5,", "max_tokens": tokens, "temperature": 0}
    body = json.dumps(request | {"ignore_eos": True, "stream": True}).encode()
    collector = _Collector(instance, pausing=pausing)
    answer = await supervisor.infer(
        instance.id, Call(COMPLETIONS, body, b"Content-Type: application/json\r\n"), collector
    )
    if answer.body is not None:
        raise PoolError(
            Code.ENGINE_FAILED, f"The engine refused the request: {answer.body[:300].decode(errors='replace')}"
        )
    return _Generated(collector.pieces, collector.pause_at, time.monotonic() - answer.first_byte_at)
