"""The list of protocols. The router, the worker's /proxy, CORS, tracing and the OpenAPI document all read it."""

from poold.protocols.anthropic import Anthropic
from poold.protocols.base import ApiProtocol
from poold.protocols.openai import OpenAi
from poold.protocols.responses import Responses

PROTOCOLS: tuple[ApiProtocol, ...] = (
    OpenAi(),
    Responses(),
    Anthropic(),
)
ENDPOINTS = tuple(endpoint for protocol in PROTOCOLS for endpoint in protocol.endpoints)

_BY_PATH = {endpoint.path: protocol for protocol in PROTOCOLS for endpoint in protocol.endpoints}


def protocol_at(path: str) -> ApiProtocol:
    """A path that no protocol lists, such as one of a model's `paths`, is taken for one of the first."""
    return _BY_PATH.get(path) or PROTOCOLS[0]
