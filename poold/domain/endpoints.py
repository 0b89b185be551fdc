"""The paths that are relayed to engines. Each protocol lists its own, and those here are named elsewhere too."""

from attrs import frozen


@frozen
class Endpoint:
    path: str
    multipart: bool = False
    generates: bool = False
    """Its replies have completion tokens."""
    open_ended: bool = False
    """Its streams have no one last event, and a reply that is neither JSON nor events is passed on as it comes."""
    is_free: bool = False
    """Only the tokenizer works on it."""
    upgrades: bool = False
    """It is a WebSocket."""


CHAT = Endpoint("/v1/chat/completions", generates=True)
COMPLETIONS = Endpoint("/v1/completions", generates=True)
RESPONSES = Endpoint("/v1/responses", generates=True)
INFILL = Endpoint("/infill", generates=True, open_ended=True)
EMBEDDINGS = Endpoint("/v1/embeddings")
TOKENIZE = Endpoint("/tokenize", is_free=True)
UPSTREAM = Endpoint("/upstream", open_ended=True)
"""It stands for the paths that a model lists. The reply is passed on whatever it is."""
UPSTREAM_SOCKET = Endpoint("/upstream", open_ended=True, upgrades=True)
REALTIME = Endpoint("/v1/realtime", open_ended=True, upgrades=True)
