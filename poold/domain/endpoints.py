"""The paths that are relayed to every engine. An engine's other routes can put it to sleep or run code."""

from enum import Enum, auto

from attrs import frozen


class Dialect(Enum):
    """How a reply's stream ends, reports an error and counts tokens."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


@frozen
class Endpoint:
    path: str
    dialect: Dialect = Dialect.OPENAI
    multipart: bool = False
    generates: bool = False
    """Its replies have completion tokens."""
    open_ended: bool = False
    """Its streams have no one last event, and a reply that is neither JSON nor events is passed on as it comes."""


CHAT = Endpoint("/v1/chat/completions", generates=True)
COMPLETIONS = Endpoint("/v1/completions", generates=True)
RESPONSES = Endpoint("/v1/responses", Dialect.RESPONSES, generates=True)
EMBEDDINGS = Endpoint("/v1/embeddings")
TOKENIZE = Endpoint("/tokenize")
UPSTREAM = Endpoint("/upstream", open_ended=True)
"""It stands for the paths that a model lists. The reply is passed on whatever it is."""

ENDPOINTS = (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    TOKENIZE,
    Endpoint("/detokenize"),
    Endpoint("/v1/messages", Dialect.ANTHROPIC, generates=True),
    Endpoint("/v1/messages/count_tokens", Dialect.ANTHROPIC),
    EMBEDDINGS,
    Endpoint("/v2/embed"),
    Endpoint("/pooling"),
    Endpoint("/classify"),
    Endpoint("/score"),
    Endpoint("/v1/score"),
    Endpoint("/rerank"),
    Endpoint("/v1/rerank"),
    Endpoint("/v2/rerank"),
    Endpoint("/v1/audio/transcriptions", multipart=True),
    Endpoint("/v1/audio/translations", multipart=True),
    Endpoint("/v1/audio/speech", open_ended=True),
    Endpoint("/v1/images/generations", open_ended=True),
    Endpoint("/v1/images/edits", multipart=True, open_ended=True),
    Endpoint("/infill", generates=True, open_ended=True),
)
