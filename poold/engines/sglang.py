"""The words in which SGLang, which runs as a command, refuses a request that does not fit into the context."""

from poold.engines.overflow import Overflow, number_in


def overflow_in(message: str) -> Overflow | None:
    if not (context := number_in(message, r"model's (?:context length \(|maximum context length of )#")):
        return None
    prompt = number_in(message, r"# tokens(?: from the input|\) is longer)")
    blames_output = "for the completion" in message
    return Overflow(context, prompt, blames_output=blames_output) if prompt else None
