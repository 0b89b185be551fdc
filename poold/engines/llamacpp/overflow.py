"""The words in which llama.cpp refuses a prompt that does not fit. It shortens an output by itself."""

from poold.engines.overflow import Overflow, number_in


def overflow_in(message: str) -> Overflow | None:
    context = number_in(message, r"available context size \(#")
    return Overflow(context, number_in(message, r"# tokens\) exceeds")) if context else None
