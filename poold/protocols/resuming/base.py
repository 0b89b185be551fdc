"""The two ways to get the rest of a reply.

An engine that is given the text so far as the beginning of its answer goes on from there. Where that is not possible,
it is asked the same again, and what the client already has is left out. No client has any part of a tool call when its
stream breaks, since the router holds those back.
"""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import ClassVar

from poold.domain.endpoints import Endpoint
from poold.domain.inference import Event, Part, Usage
from poold.protocols import sse
from poold.protocols.base import Continuation, Json, Sent, Unsound, message_in
from poold.protocols.decoding import count_in, object_in

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

# These ask for something about each token or of several replies, which two streams cannot be joined in.
_NEVER = (
    *("logprobs", "top_logprobs", "n_probs", "return_token_ids", "enable_response_messages"),
    *("echo", "suffix", "use_beam_search"),
)
# With these, an engine would treat the text so far as a prompt, where it must treat it as output.
_ONLY_AFRESH = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "json_schema"),
    *("truncate_prompt_tokens", "prompt_embeds"),
)
# An answer is known again by this many of its first characters.
_OPENING = 20
# A template that closes one turn and opens another adds at least this many tokens.
_TOKENS_BETWEEN_TURNS = 3


class Resumption(Continuation):
    """What the APIs' continuations have in common. The constructor raises `Unsound`."""

    limits: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens", "n_predict")

    def __init__(self, endpoint: Endpoint, request: Json, first: Json, said: Iterable[tuple[Part, str]], sent: Sent):
        if member := next((name for name in _NEVER if request.get(name)), None):
            raise Unsound(f"the request has {member}")
        if (request.get("n") or 1) != 1 or request.get("prompt_logprobs") is not None:
            raise Unsound("the request has n or prompt_logprobs")
        if not first:
            raise Unsound("it had not yet named its id")
        self.endpoint = endpoint
        self.has_output = any(sent.deltas.values())
        self._request, self._first, self._deltas = request, first, sent.deltas
        self._reasoning = self._text = ""
        for part, text in said:
            if part == "text":
                self._text += text
            elif text and self._text.strip():
                raise Unsound("it has reasoning after its text")
            else:
                self._reasoning += text

    async def request(self, measure: Callable[[Json], Awaitable[Usage | None]]) -> Json | None:
        # Trailing whitespace is tokenised differently, and some templates drop it. So the engine generates it again.
        kept, is_free = self._text.rstrip(), not any(self._request.get(name) for name in _ONLY_AFRESH)
        extended = self._extended(kept) if kept and is_free else None
        self._before = await measure(self._for_one_token(self._request)) if extended else None
        after = await measure(self._for_one_token(extended)) if extended and self._before else None
        self._has_spoken = self._hides_reasoning = False
        self._opening = self._written = ""
        # If the prompt has not grown, the engine has dropped the begun answer.
        if not (extended and self._before and after) or after.prompt_tokens == self._before.prompt_tokens:
            self._before, self._repeated_reasoning, self._repeated_text = None, self._reasoning, self._text
            return self._request
        self._repeated_reasoning, self._repeated_text = "", self._text[len(kept) :]
        # An event can hold several tokens, so only the engine can count them. But its template may drop the reasoning.
        at_least = self._deltas["reasoning"] + self._deltas["text"] - len(self._repeated_text)
        self._earlier_tokens = max(after.prompt_tokens - self._before.prompt_tokens, at_least)
        may_be_closed, opening = self._earlier_tokens - at_least >= _TOKENS_BETWEEN_TURNS, kept.lstrip()[:_OPENING]
        if may_be_closed and len(opening) == _OPENING and kept.count(opening) == 1:
            self._opening = opening
        left = {
            name: max(limit - self._earlier_tokens, 0)
            for name in (*self.limits, "min_tokens")
            if (limit := count_in(extended.get(name)))
        }
        return None if any(left.get(name) == 0 for name in self.limits) else extended | left

    def splice(self, event: Event) -> list[bytes]:
        value = object_in(sse.data_of(event.data))
        if value.get("error") or value.get("type") == "error":
            raise Unsound(f"the next engine answered {message_in(sse.data_of(event.data))}")
        self.has_output |= bool(event.text)
        spliced = list(self._spliced(value, event)) if value or event.is_last else []
        if (event.finishes or event.part == "call") and self._repeated_text.strip():
            raise Unsound("the next engine wrote a shorter text")
        return spliced

    @abstractmethod
    def _extended(self, text: str) -> Json | None:
        """The request with the reasoning and this text as the beginning of its answer, if it can have one."""

    @abstractmethod
    def _spliced(self, value: Json, event: Event) -> Iterator[bytes]: ...

    def _for_one_token(self, request: Json) -> Json:
        """Its usage tells the prompt's length on every engine and in every API, and it leaves the prompt cached."""
        kept = {name: value for name, value in request.items() if name not in ("stream_options", "min_tokens")}
        return kept | {name: 1 for name in self.limits if name in request or name == self.limits[0]} | {"stream": False}

    def _new_reasoning(self, text: str) -> str:
        """Once an engine thinks otherwise than the first did, the client gets no more of its reasoning."""
        if self._has_spoken or not text:
            return text
        if self._before:
            raise Unsound("the next engine began a new answer")
        same = _same_length(self._repeated_reasoning, text)
        self._hides_reasoning |= same < min(len(text), len(self._repeated_reasoning)) or bool(self._text.strip())
        self._repeated_reasoning = self._repeated_reasoning[same:]
        return "" if self._hides_reasoning else text[same:]

    def _new_text(self, text: str) -> str:
        if len(self._written) < len(self._opening):
            self._written = (self._written + text).lstrip()
            if self._written.startswith(self._opening):
                raise Unsound("the next engine began a new answer")
        same = _same_length(self._repeated_text, text)
        self._repeated_text = self._repeated_text[same:]
        self._has_spoken |= bool(text.strip())
        if same < len(text):
            if self._repeated_text.strip():
                raise Unsound("the next engine wrote another text")
            self._repeated_text = ""
        return text[same:]

    def _usage(self, usage: Json, prompt: str, output: str) -> Json:
        """The new stream's usage, as that of the whole reply. The APIs differ in their names for the two counts."""
        if not (before := self._before):
            return usage
        generated = self._earlier_tokens + (usage.get(output) or 0)
        whole = {prompt: before.prompt_tokens, "total_tokens": before.prompt_tokens + generated, output: generated}
        details = {
            prompt: {"cached_tokens": before.cached_tokens},
            output: {"reasoning_tokens": self._deltas["reasoning"]},
        }
        for name, counts in details.items():
            if given := usage.get(f"{name}_details"):
                whole[f"{name}_details"] = given | counts
        return usage | whole


def _same_length(one: str, other: str) -> int:
    """Of the beginning that both have."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def is_forced(request: Json) -> bool:
    """Whether a grammar makes the answer a tool call."""
    return request.get("tool_choice") not in (None, "auto", "none")
