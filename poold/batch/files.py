"""The operations on files, and the removal of those that have expired."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from poold.batch.folder import BatchFolder
from poold.config.schema import BatchConfig
from poold.domain import codec
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, invalid
from poold.manager.state.registry import Change, Registry, Table
from poold.util.errors import is_disk_full
from poold.util.threads import in_own_thread
from poold.util.units import DAY_S, GIB, MIB
from poold.wire import batches as b
from poold.wire.messages import Done

StoredT = TypeVar("StoredT", b.StoredFile, b.StoredBatch)

MAX_FILES = 10_000
_LONGEST_NAME = 255
_UPLOAD_GONE_AFTER_S = 300
# A key may hold so many times what stays free. So it never takes all, and its uploads leave room for its results.
_SHARE_FOR_UPLOADS = 2
_SHARE_FOR_RESULTS = 4


class _Upload(NamedTuple):
    owner: b.Caller | None
    size: int
    heard_at: float


class Files:
    def __init__(self, registry: Registry, folder: BatchFolder, config: Callable[[], BatchConfig]) -> None:
        self.folder = folder
        self._registry = registry
        self._table = registry.files
        self._config = config
        self._uploads: dict[str, _Upload] = {}

    def used_bytes(self) -> int:
        return sum(self._segments().values())

    def why_full(self, owner: b.Caller) -> str | None:
        """Why the key's batches can store no more results."""
        return self._beyond(_SHARE_FOR_RESULTS, owner, [])

    def _check_room(self, upload_id: str, upload: _Upload) -> None:
        others = [each for name, each in self._uploads.items() if name != upload_id]
        if why := self._beyond(_SHARE_FOR_UPLOADS, upload.owner, [upload, *others]):
            raise PoolError(Code.REQUEST_TOO_LARGE, why)

    def _beyond(self, share: int, owner: b.Caller | None, uploads: list[_Upload]) -> str | None:
        limit_gb, own_uploads = self._config().max_total_gb, [each for each in uploads if owner and each.owner == owner]
        own = sum(self._segments(owner).values()) + sum(each.size for each in own_uploads) if owner else 0
        if own > share * (limit_gb * GIB - self.used_bytes() - sum(each.size for each in uploads)):
            what = f"max_total_gb ({limit_gb:g})"
            return f"This key's files would take more than its share of {what}. Delete some, or raise that limit."
        own = sum(each.owner == owner for each in self._table.values()) + len(own_uploads)
        if own > share * (MAX_FILES - len(self._table) - len(uploads)):
            return f"This key would have more than its share of the pool's {MAX_FILES:,} files. Delete some."
        return None

    async def write_upload(self, chunk: b.UploadChunk) -> Done:
        upload = _Upload(chunk.caller, max(chunk.offset + len(chunk.data), chunk.at_least), time.time())
        if chunk.id in self._table:
            raise invalid("That upload has ended.")
        if upload.size > (limit_mb := self._config().max_file_mb) * MIB:
            raise PoolError(Code.REQUEST_TOO_LARGE, f"The file is larger than max_file_mb ({limit_mb:g}). Split it.")
        if chunk.id not in self._uploads or upload.size > self._uploads[chunk.id].size:
            self._check_room(chunk.id, upload)
        self._uploads[chunk.id] = upload
        with disk_errors(self.folder):
            await in_own_thread(lambda: self.folder.write(chunk.id, chunk.offset, chunk.data, durable=False))
        return Done()

    async def end_upload(self, end: b.UploadEnd) -> b.FileObject:
        if end.id not in self._table:
            self._check_room(end.id, _Upload(end.caller, end.size, time.time()))
            with disk_errors(self.folder):
                await in_own_thread(lambda: self.folder.write(end.id, end.size, b"", durable=True))
            file = self.new_file(
                end.id, end.filename, "batch", end.caller, (b.Segment(end.id, end.size),), end.expires_after
            )
            await self._registry.edit(lambda: [self._table.change(end.id, file)])
        self._uploads.pop(end.id, None)
        return owned(self._table, end.id, end.caller, "file").view

    async def drop_upload(self, chunk: b.UploadChunk) -> Done:
        self._uploads.pop(chunk.id, None)
        await self.remove_unused([b.Segment(chunk.id, 0)])
        return Done()

    def new_file(
        self,
        file_id: str,
        name: str,
        purpose: str,
        owner: b.Caller,
        segments: tuple[b.Segment, ...],
        expiry: b.Expiry | None,
    ) -> b.StoredFile:
        now, keep_s = time.time(), self._config().keep_days * DAY_S
        view = b.FileObject(
            id=file_id,
            bytes=sum(each.size for each in segments),
            created_at=int(now),
            expires_at=round(int(now) + min(keep_s, expiry.seconds if expiry else keep_s)),
            filename=name[:_LONGEST_NAME],
            purpose=purpose,
        )
        return b.StoredFile(view=view, owner=owner, segments=segments)

    async def get(self, request: b.OwnedId) -> b.FileObject:
        return owned(self._table, request.id, request.caller, "file").view

    async def read(self, query: b.ChunkQuery) -> b.FileChunk:
        segments = owned(self._table, query.id, query.caller, "file").segments
        with disk_errors(self.folder):
            return b.FileChunk(await in_own_thread(self.folder.read, segments, query.offset))

    async def list_files(self, request: b.OwnedPage) -> b.ObjectPage:
        wanted = (each for each in self._table.values() if request.query.purpose in (None, each.view.purpose))
        return page_of(wanted, request, MAX_FILES, lambda each: each.view)

    async def delete(self, request: b.OwnedId) -> b.DeletedFile:
        await self._delete([owned(self._table, request.id, request.caller, "file")])
        return b.DeletedFile(id=request.id)

    async def delete_expired(self) -> None:
        now, keep_s = time.time(), self._config().keep_days * DAY_S
        self._uploads = {
            name: each for name, each in self._uploads.items() if each.heard_at > now - _UPLOAD_GONE_AFTER_S
        }
        await self._delete(
            [each for each in self._table.values() if min(each.view.expires_at, each.view.created_at + keep_s) <= now]
        )

    async def remove_abandoned(self) -> None:
        # An entry that is set aside has files too, which only a newer poold can tell.
        if not (self._table.set_aside or self._registry.batches.set_aside):
            await in_own_thread(self.folder.remove_abandoned, self._segments())

    async def remove_unused(self, segments: Iterable[b.Segment]) -> None:
        """A batch that is under way keeps its input, even if that file has been deleted."""
        await in_own_thread(self.folder.remove, {each.name for each in segments} - self._segments().keys())

    async def _delete(self, files: list[b.StoredFile]) -> None:
        def plan() -> Iterable[Change]:
            return [self._table.change(each.view.id, None) for each in files]

        if files:
            await self._registry.edit(plan, essential=True)
            await self.remove_unused(segment for each in files for segment in each.segments)

    def _segments(self, owner: b.Caller | None = None) -> dict[str, int]:
        groups = [each.segments for each in self._table.values() if owner is None or each.owner == owner]
        running = (each for each in self._registry.batches.values() if each.input)
        groups += [(*each.input, *each.output, *each.errors) for each in running if owner in (None, each.owner)]
        return {segment.name: segment.size for group in groups for segment in group}


def owned(table: Table[StoredT], object_id: str, caller: b.Caller, kind: str) -> StoredT:
    """Another key's object looks like one that does not exist."""
    if (found := table.get(object_id)) is None or not caller.may_see(found.owner):
        raise PoolError(Code.NOT_FOUND, f"There is no {kind} {shown(object_id)}.")
    return found


def page_of(
    stored: Iterable[StoredT], request: b.OwnedPage, limit: int, view: Callable[[StoredT], object]
) -> b.ObjectPage:
    """The cursor holds even if its object has been deleted, since ids sort by age."""
    query, limit = request.query, request.query.limit or limit
    newest_first = query.order == "desc"
    found = sorted(
        (each for each in stored if request.caller.may_see(each.owner)),
        key=lambda each: each.view.id,
        reverse=newest_first,
    )
    if after := query.after:
        found = [each for each in found if (each.view.id < after if newest_first else each.view.id > after)]
    page = found[:limit]
    return b.ObjectPage(
        data=tuple(codec.write(view(each)) for each in page),
        first_id=page[0].view.id if page else None,
        last_id=page[-1].view.id if page else None,
        has_more=len(found) > limit,
    )


@contextmanager
def disk_errors(folder: BatchFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = Code.RESOURCE_INSUFFICIENT if is_disk_full(error) else Code.INTERNAL_ERROR
        raise PoolError(code, f"The batch folder {folder.path} cannot be used: {error.strerror}.") from None
