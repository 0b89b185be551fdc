"""Files and batches: as clients see them, which is as OpenAI has them, and as a router asks the manager about them."""

import re
from typing import Annotated, Any

from attrs import field, frozen

from poold.domain.access import ADMIN, KeySpec, KeyView
from poold.domain.checks import OneOf, between, must_be, not_negative
from poold.domain.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES

BATCH_ENDPOINTS = {each.path: each for each in (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES)}
UNDER_WAY = ("validating", "in_progress", "finalizing", "cancelling")
STATUSES = (*UNDER_WAY, "completed", "failed", "expired", "cancelled")
CHUNK_BYTES = 1 << 20

_file_id = must_be("the id of an upload", re.compile(r"file-[0-9a-f]{24}").fullmatch)
_metadata = must_be(
    "at most 16 pairs, with names of up to 64 characters and values of up to 512",
    lambda pairs: len(pairs) <= 16 and all(len(name) <= 64 and len(value) <= 512 for name, value in pairs.items()),
)


@frozen(kw_only=True)
class Caller:
    """The owner of a file or a batch, as it is stored."""

    key: str = field(eq=False)
    """The name that the key had at the time."""
    since: str = ""
    """The key's id, or for a key that has only its name as its id, the time when it was made."""

    @staticmethod
    def of(key: KeySpec) -> "Caller":
        if not isinstance(key, KeyView):
            return Caller(key=key.name)
        return Caller(key=key.name, since=str(key.created_at) if key.id == key.name else key.id)

    def may_see(self, owner: "Caller") -> bool:
        return self == owner or self.key == ADMIN


@frozen(kw_only=True)
class Expiry:
    anchor: Annotated[str, OneOf(lambda: ("created_at",))] = "created_at"
    seconds: int = field(validator=between(3600, 2_592_000))


@frozen(kw_only=True)
class FileObject:
    id: str
    object: str = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: str = "processed"


@frozen(kw_only=True)
class RequestCounts:
    total: int = 0
    completed: int = 0
    failed: int = 0


@frozen(kw_only=True)
class BatchUsage:
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_details: dict[str, int] = field(factory=lambda: {"cached_tokens": 0})
    output_tokens_details: dict[str, int] = field(factory=lambda: {"reasoning_tokens": 0})


@frozen(kw_only=True)
class LineProblem:
    code: str
    message: str
    line: int | None = None
    param: str | None = None


@frozen(kw_only=True)
class LineProblems:
    object: str = "list"
    data: tuple[LineProblem, ...]


@frozen(kw_only=True)
class BatchObject:
    id: str
    object: str = "batch"
    endpoint: str
    input_file_id: str
    completion_window: str
    status: str = "validating"
    errors: LineProblems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts = RequestCounts()
    usage: BatchUsage = BatchUsage()
    metadata: dict[str, str] | None = None
    model: str | None = None
    """Set if all lines name the same."""
    waiting_for: str | None = None
    """Why no line runs at the moment."""
    seconds_left: int | None = None
    """At the pace of the last minute."""
    lines_not_run: int = 0
    """It was cancelled or expired before their turn. They are in the error file, and so in `request_counts.failed`."""

    @property
    def lines_failed(self) -> int:
        return self.request_counts.failed - self.lines_not_run


@frozen(kw_only=True)
class NewBatch:
    input_file_id: str
    endpoint: Annotated[str, OneOf(lambda: list(BATCH_ENDPOINTS))]
    completion_window: Annotated[str, OneOf(lambda: ("24h",))] = "24h"
    metadata: dict[str, str] | None = field(default=None, validator=_metadata)
    output_expires_after: Expiry | None = None


@frozen(kw_only=True)
class PageQuery:
    after: str | None = None
    limit: int | None = field(default=None, validator=between(1, 10_000))
    order: Annotated[str, OneOf(lambda: ("asc", "desc"))] = "desc"
    purpose: str | None = None


@frozen(kw_only=True)
class ObjectPage:
    object: str = "list"
    data: tuple[dict[str, Any], ...]
    first_id: str | None
    last_id: str | None
    has_more: bool


@frozen(kw_only=True)
class DeletedFile:
    id: str
    object: str = "file"
    deleted: bool = True


@frozen(kw_only=True)
class ById:
    id: str


# What a router sends.


@frozen(kw_only=True)
class OwnedId(ById):
    caller: Caller


@frozen(kw_only=True)
class OwnedPage:
    caller: Caller
    query: PageQuery


@frozen(kw_only=True)
class BatchOrder:
    caller: Caller
    id: str = field(validator=must_be("the id of a batch", re.compile(r"batch_[0-9a-f]{24}").fullmatch))
    """The router chooses it, so that the order is idempotent."""
    batch: NewBatch


@frozen(kw_only=True)
class UploadChunk:
    id: str = field(validator=_file_id)
    offset: int = field(default=0, validator=not_negative)
    data: bytes = b""
    caller: Caller | None = None
    """None from an older router. The key's share is then checked only at the end."""
    at_least: int = 0
    """The size that the whole file is known to reach, so that it can be refused before it is sent."""


@frozen(kw_only=True)
class UploadEnd:
    caller: Caller
    id: str = field(validator=_file_id)
    size: int = 0
    filename: str = ""
    expires_after: Expiry | None = None


@frozen(kw_only=True)
class ChunkQuery(OwnedId):
    offset: int = field(default=0, validator=not_negative)


@frozen
class FileChunk:
    data: bytes


# What the manager stores.


@frozen
class Segment:
    """The beginning of a file in the batch folder. Bytes beyond `size` were never committed, and are ignored."""

    name: str
    size: int


@frozen(kw_only=True)
class StoredFile:
    view: FileObject
    owner: Caller
    segments: tuple[Segment, ...]


@frozen(kw_only=True)
class StoredBatch:
    view: BatchObject
    owner: Caller
    input: tuple[Segment, ...]
    """Empty once the batch has ended, as are the next two."""
    output: tuple[Segment, ...] = ()
    errors: tuple[Segment, ...] = ()
    output_expires_after: Expiry | None = None
