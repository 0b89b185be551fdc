"""`truncate_prompt_tokens` for embeddings, which llama-server lacks."""

from contextlib import suppress
from typing import Any

import msgspec

from poold.domain.endpoints import EMBEDDINGS
from poold.domain.failures import EngineFailure
from poold.domain.inference import Call
from poold.engines.llamacpp.control import LlamaCppControl

_MEMBER = "truncate_prompt_tokens"
# A text has at most one token for each byte, and these around it.
_SPECIAL_TOKENS = 4


async def truncate_inputs(call: Call, control: LlamaCppControl) -> None:
    """Replaces each input that is too long by its first tokens. The server itself refuses a bad request."""
    if call.endpoint.path != EMBEDDINGS.path or _MEMBER.encode() not in await call.options():
        return
    with suppress(EngineFailure, ValueError, TypeError, KeyError, RecursionError):
        fields = msgspec.json.decode(call.body, type=dict[str, Any])
        # The server wants room for one more token.
        most = (await control.properties()).context - 1
        most = min(most, fields[_MEMBER]) if fields[_MEMBER] > 0 else most
        inputs = [fields["input"]] if isinstance(fields["input"], str) else fields["input"]
        cut = [await _cut(each, most, control) for each in inputs]
        if cut != inputs:
            call.body = msgspec.json.encode(fields | {"input": cut})


async def _cut(text: object, most: int, control: LlamaCppControl) -> object:
    if not isinstance(text, str) or len(text.encode()) + _SPECIAL_TOKENS <= most:
        return text
    tokens = await control.tokenize(text)
    # The last token stays, since models pool on their closing one.
    return text if len(tokens) <= most else [*tokens[: most - 1], tokens[-1]]
