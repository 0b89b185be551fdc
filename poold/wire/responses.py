"""What routers ask of the workers that hold stored responses. JSON travels as bytes, so that it is not decoded."""

import hashlib
from functools import lru_cache

from attrs import frozen

from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError

ID_PREFIX = "resp_"
_TAG_LENGTH = 8


@lru_cache(maxsize=1024)
def tag_of(worker_id: str) -> str:
    """What stands for a worker in the ids of the responses that it holds."""
    return hashlib.sha256(worker_id.encode()).hexdigest()[:_TAG_LENGTH]


def tag_in(response_id: str) -> str:
    return response_id.removeprefix(ID_PREFIX)[:_TAG_LENGTH]


def no_such_response(response_id: str) -> PoolError:
    why = "It has expired or been deleted, is another key's, or was not stored. Without a key, send store: true."
    return PoolError(Code.NOT_FOUND, f"There is no response {shown(response_id)}. {why}")


@frozen(kw_only=True)
class OwnedResponse:
    owner: str
    """The id of a key."""
    id: str


@frozen(kw_only=True)
class ResponseState(OwnedResponse):
    response: bytes = b""
    """The object that clients get. Empty if it has not changed."""
    output: bytes | None = None
    """An array of the items that later turns get. None while the response is being generated."""
    instance: str = ""
    events: bytes = b""
    """The newest events of a background response."""
    event_count: int = 0
    """With all earlier ones."""


@frozen(kw_only=True)
class NewResponse(ResponseState):
    parent: str | None
    input: bytes
    """An array of the items that follow the parent's output."""
    session: str


@frozen
class Conversation:
    items: bytes
    """All of a response's chain, with commas between them."""
    instance: str
    session: str


@frozen
class ResponseJson:
    data: bytes


@frozen(kw_only=True)
class ResponseEventQuery(OwnedResponse):
    start: int
    """A sequence number."""
    wait_s: float


@frozen
class ResponseEvents:
    events: bytes
    end: int
    """The number of the next event."""
    response: bytes | None
    """Set once the response has ended, and no further events are stored."""


@frozen(kw_only=True)
class ItemPaging:
    after: str | None = None
    before: str | None = None
    limit: int = 20
    order: str = "desc"


@frozen(kw_only=True)
class InputItemQuery(OwnedResponse):
    paging: ItemPaging


@frozen(kw_only=True)
class ItemReferences:
    owner: str
    ids: tuple[str, ...]


@frozen
class StoredItem:
    id: str
    data: bytes


@frozen
class StoredItems:
    items: tuple[StoredItem, ...]
    has_more: bool = False
