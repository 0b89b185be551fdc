"""The words in which vLLM's versions refuse a request that does not fit into the context."""

import re

from poold.engines.overflow import Overflow, number_in

_CONTEXT = r"(?:maximum (?:context|model) length(?: is| of)?|max_model_len(?:=max_total_tokens)?)[ =(]+#"
_PROMPT = r"# (?:input tokens|in the messages)|(?:prompt length|Input length|prompt \(length)[ (]+#"
_ABOUT_THE_OUTPUT = re.compile(r"cannot be greater|is too large|(?<!\b0) output tokens and|in the completion")
_INEXACT = re.compile(r"at least|characters")


def overflow_in(message: str) -> Overflow | None:
    if not (context := number_in(message, _CONTEXT)):
        return None
    is_exact, blames_output = not _INEXACT.search(message), bool(_ABOUT_THE_OUTPUT.search(message))
    return Overflow(context, number_in(message, _PROMPT), is_exact, blames_output)
