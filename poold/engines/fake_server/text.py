"""The fake model: a tokenizer, a chat template, and text and vectors that depend only on the input."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator

TOKEN = re.compile(r" ?\S+|\s")
WORDS = tuple(
    TOKEN.findall(
        " amber anchor birch breeze brook canyon cedar cloud coral dawn delta dune ember fern field fjord"
        " flint frost glade grove harbor hazel heron island ivy lagoon lake lantern maple marsh meadow mist"
        " moon moss north oak ocean otter pebble pine pond quartz rain reed ridge river sage sand shore sky"
        " slate snow spring star stone storm summit thorn tide trail valley wave willow wind"
    )
)
NEWLINE_ONE_IN = 7
GARBAGE = "!"


def tokenize(text: str) -> list[str]:
    return TOKEN.findall(text)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def render_chat(turns: list[tuple[str, str]], *, generation_prompt: bool, continue_final: bool) -> str:
    """Trims the end of each message, as Llama 3's template does."""
    end = "\n<|end|>\n"
    prompt = "".join(f"<|{role}|>\n{content.rstrip()}{end}" for role, content in turns)
    if continue_final:
        return prompt.removesuffix(end)
    return prompt + "<|assistant|>\n" if generation_prompt else prompt


def continuation(prompt: str, token_bytes: int = 0) -> Iterator[str]:
    """Endless tokens, each a function of all the text before it.

    Whether a newline comes next depends on the text without its trailing whitespace. So a prompt that was cut
    after a newline gets that newline again, as from a real model.
    """
    whole, trimmed = zlib.crc32(encode(prompt)), zlib.crc32(encode(prompt.rstrip()))
    while True:
        if trimmed % NEWLINE_ONE_IN == 0 and not token_bytes:
            whole = zlib.crc32(b"\n", whole)
            yield "\n"
        word = WORDS[(whole >> 8) % len(WORDS)].ljust(token_bytes, "x")
        whole = trimmed = zlib.crc32(encode(word), whole)
        yield word


def rest_of(response: str, begun: str) -> list[str]:
    """The tokens of a fixed response that are still due after a text which may end with its beginning."""
    tokens, end = tokenize(response), len(response)
    for done in range(len(tokens), 0, -1):
        if begun.endswith(response[:end]):
            return tokens[done:]
        end -= len(tokens[done - 1])
    return tokens


def vector(text: str, dimensions: int) -> list[float]:
    raw = [byte - 127.5 for byte in hashlib.shake_128(encode(text)).digest(dimensions)]
    norm = math.hypot(*raw)
    return [value / norm for value in raw]


class Vocabulary:
    """Token ids. Any word is a token, so it remembers those whose ids it has given out."""

    def __init__(self) -> None:
        self._tokens: dict[int, str] = {}

    def ids(self, tokens: Iterable[str]) -> list[int]:
        pairs = [(zlib.crc32(encode(token)) >> 1, token) for token in tokens]
        self._tokens.update(pairs)
        return [number for number, _ in pairs]

    def text(self, ids: Iterable[int]) -> str:
        return "".join(self._tokens.get(number, f" t{number}") for number in ids)
