"""`fit_max_tokens`: lowers an output limit that a model's context cannot hold, and words an overflow for agents."""

import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
from attrs import evolve

from poold.domain.endpoints import Dialect
from poold.domain.inference import Answer
from poold.domain.presets import Preset
from poold.router.admission.body import Fields
from poold.router.admission.tokens import count_in

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LONGEST_REFUSAL = 8192
# The words of vLLM's versions, llama.cpp and SGLang.
_CONTEXT = re.compile(
    r"(?:maximum (?:context|model) length(?: is| of)?|max_model_len(?:=max_total_tokens)?|available context size"
    r"|model's context length)[ =(]+(\d{1,9})"
)
_PROMPT = re.compile(
    r"(\d{1,9}) (?:input tokens|in the messages|tokens from the input|tokens\) (?:exceeds|is longer))"
    r"|(?:prompt length|Input length|prompt \(length)[ (]+(\d{1,9})"
)
_ABOUT_THE_OUTPUT = re.compile(
    r"cannot be greater|is too large|(?<!\b0) output tokens and|in the completion|for the completion"
)
_INEXACT = re.compile(r"at least|characters")


class Overflow(NamedTuple):
    """An engine's refusal of a request that does not fit into its context."""

    context: int
    prompt: int
    """0 if the engine has not counted it. It may be too low, unless `is_exact`."""
    is_exact: bool
    blames_output: bool
    reply: dict[str, object]
    error: dict[str, object]

    def lowered(self, limit: int) -> int:
        """The next output limit to try, or 0 if none would help."""
        if not self.blames_output or self.prompt >= self.context:
            return 0
        if limit > self.context and not self.prompt:
            return self.context
        room = self.context - self.prompt
        return room if self.is_exact and room < limit else min(limit, self.context) // 2

    def for_agents(self, answer: Answer, dialect: Dialect) -> Answer:
        """Agents shorten their history only at the words or the code of their own API."""
        if dialect is Dialect.ANTHROPIC:
            words = f"prompt is too long: {max(self.prompt, self.context + 1)} tokens > {self.context} maximum"
            changed = {"type": "invalid_request_error", "message": f"{words}. {self.error['message']}"}
            reply = self.reply | {"type": "error", "error": self.error | changed}
        else:
            reply = self.reply | {"error": self.error | {"code": "context_length_exceeded"}}
        return evolve(answer, body=msgspec.json.encode(reply))


def overflow_in(answer: Answer) -> Overflow | None:
    if answer.status == 400 and answer.body and len(answer.body) < _LONGEST_REFUSAL:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            reply = msgspec.json.decode(answer.body)
            error = reply.get("error", reply)
            if context := _CONTEXT.search(message := error["message"]):
                prompt = int(found[1] or found[2]) if (found := _PROMPT.search(message)) else 0
                is_exact = bool(prompt) and not _INEXACT.search(message)
                return Overflow(
                    int(context[1]), prompt, is_exact, bool(_ABOUT_THE_OUTPUT.search(message)), reply, error
                )
    return None


def limits_in(fields: Fields, defaults: Preset, overrides: Preset) -> dict[str, int]:
    """The output limits that the engine would get."""
    given = ((name, overrides.get(name) or getattr(fields, name) or defaults.get(name)) for name in _LIMITS)
    return {name: limit for name, value in given if value and (limit := count_in(value))}
