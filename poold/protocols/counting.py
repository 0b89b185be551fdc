"""The tokens that a reply has used: as its server reports them, or else as its text suggests."""

from typing import Annotated, Any

import msgspec

from poold.domain.inference import Usage

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] | None

BYTES_PER_TOKEN = 4
_GENERATED = ("text", "content", "reasoning", "reasoning_content", "thinking", "refusal", "arguments", "name")


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Count = None
    reasoning_tokens: Count = None


class Counts(msgspec.Struct, gc=False):
    """A `usage` member. Servers use any of these names, whatever the API."""

    prompt_tokens: Count = None
    completion_tokens: Count = None
    input_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None

    def read(self) -> Usage | None:
        """None if it counts nothing."""
        output = self.completion_tokens or self.output_tokens or 0
        total = self.total_tokens or 0
        prompt = self.prompt_tokens or self._input(output) or max(total - output, 0)
        # Some services leave reasoning out of the output's count.
        details = self.completion_tokens_details or self.output_tokens_details
        reasoning = (details and details.reasoning_tokens) or 0
        output = max(output + (reasoning if reasoning > output else 0), total - prompt)
        return Usage(prompt, output, min(self._cached(), prompt)) if prompt or output else None

    def _input(self, output: int) -> int:
        given = self.input_tokens or 0
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        # Anthropic's input_tokens leaves the cached ones out. A total can show that another server's does not.
        return given if cached <= given and given + output == self.total_tokens else given + cached

    def _cached(self) -> int:
        details = self.prompt_tokens_details or self.input_tokens_details
        return (details and details.cached_tokens) or self.cache_read_input_tokens or self.prompt_cache_hit_tokens or 0


def tokens_in(text: str) -> int:
    """An estimate, since the router has no tokenizer."""
    return -(-len(text.encode(errors="replace")) // BYTES_PER_TOKEN)


def generated_in(output: Any) -> str:
    """All that a model has written in a part of a decoded reply, in the shape of any API."""
    texts, left = [], [output]
    while left:
        match left.pop():
            case list() as values:
                left += values
            case dict() as members:
                texts += [value for name in _GENERATED if isinstance(value := members.get(name), str)]
                # Anthropic gives a call's arguments as an object.
                texts += [str(members["input"])] if members.get("input") else []
                left += [value for name, value in members.items() if name not in ("input", "logprobs")]
    return "".join(texts)
