"""A router's `/v1/files` and `/v1/batches`. Files pass through it in parts, so none is ever held whole."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from poold.auth.keyring import Keyring
from poold.batch.folder import new_id
from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.domain.access import ADMIN
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, invalid
from poold.net.server.api import MAX_ADMIN_BODY_MB, Api, json_reply
from poold.net.server.requests import read_body
from poold.util.tasks import within
from poold.util.text import encodable
from poold.wire import batches as b
from poold.wire import operations as ops
from poold.wire.access.roles import Permission
from poold.wire.operations import Operation, Peer

T = TypeVar("T")

# Each transfer holds a chunk or two.
_TRANSFERS_FOR_A_KEY = 8
_TRANSFERS = 32
_FORM_BYTES = 16 * 1024
_MOST_FIELDS = 8
_PIECE_BYTES = 256 * 1024


class BatchRoutes:
    def __init__(self, keyring: Keyring, manager: Peer, config: Callable[[], RouterConfig]) -> None:
        self._keyring = keyring
        self._manager = manager
        self._config = config
        self._transfers: Counter[str] = Counter()

    def add_to(self, api: Api) -> None:
        api.add("POST", "/v1/files", self._upload, Permission.USE)
        api.add("GET", "/v1/files", partial(self._list, ops.LIST_FILES), Permission.USE)
        api.add("GET", "/v1/files/{id}", partial(self._by_id, ops.GET_FILE), Permission.USE)
        api.add("DELETE", "/v1/files/{id}", partial(self._by_id, ops.DELETE_FILE), Permission.USE)
        api.add("GET", "/v1/files/{id}/content", self._download, Permission.USE)
        api.add("POST", "/v1/batches", self._create, Permission.USE)
        api.add("GET", "/v1/batches", partial(self._list, ops.LIST_BATCHES), Permission.USE, routine=True)
        api.add("GET", "/v1/batches/{id}", partial(self._by_id, ops.GET_BATCH), Permission.USE, routine=True)
        api.add("POST", "/v1/batches/{id}/cancel", partial(self._by_id, ops.CANCEL_BATCH), Permission.USE)
        # The admin routes show every key's batches, even in a pool that has no admin key.
        admin, administer = b.Caller(key=ADMIN), Permission.ADMINISTER
        every_batch = partial(self._list, ops.LIST_BATCHES, caller=admin)
        api.add("GET", "/admin/batches", every_batch, Permission.READ, routine=True)
        api.add("POST", "/admin/batches/{id}/cancel", partial(self._by_id, ops.CANCEL_BATCH, caller=admin), administer)
        api.add("GET", "/admin/files/{id}/content", partial(self._download, caller=admin), administer)

    async def _by_id(
        self, operation: Operation[b.OwnedId, Any], request: web.Request, caller: b.Caller | None = None
    ) -> web.Response:
        asked = b.OwnedId(caller=caller or self._keyring.caller(request), id=request.match_info["id"])
        return json_reply(await self._manager.call(operation, asked))

    async def _list(
        self, operation: Operation[b.OwnedPage, b.ObjectPage], request: web.Request, caller: b.Caller | None = None
    ) -> web.Response:
        caller = caller or self._keyring.caller(request)
        query = codec.read_strictly(
            {name: _number_or_text(name == "limit", text) for name, text in request.query.items()}, b.PageQuery
        )
        return json_reply(await self._manager.call(operation, b.OwnedPage(caller=caller, query=query)))

    async def _create(self, request: web.Request) -> web.Response:
        caller = self._keyring.caller(request)
        body = codec.parse_json(await read_body(request, MAX_ADMIN_BODY_MB, self._config().client_stall_timeout_s))
        order = b.BatchOrder(caller=caller, id=new_id("batch_"), batch=codec.read_strictly(body, b.NewBatch))
        return json_reply(await self._manager.call(ops.CREATE_BATCH, order))

    async def _upload(self, request: web.Request) -> web.Response:
        caller, file_id = self._keyring.caller(request), new_id("file-")
        if request.content_type != "multipart/form-data":
            raise invalid("Send the file as multipart/form-data, with the fields purpose and file.")
        with self._transfer(caller):
            try:
                return json_reply(
                    await self._manager.call(ops.END_UPLOAD, await self._receive(request, caller, file_id))
                )
            except BaseException:
                with suppress(PoolError, TimeoutError):
                    await within(self._manager.call(ops.DROP_UPLOAD, b.UploadChunk(id=file_id)), 2)
                raise

    async def _receive(self, request: web.Request, caller: b.Caller, file_id: str) -> b.UploadEnd:
        at_least = (request.content_length or 0) - _FORM_BYTES
        chunk = partial(b.UploadChunk, id=file_id, caller=caller, at_least=at_least)
        await self._manager.call(ops.WRITE_UPLOAD, chunk())
        fields, filename, size = dict[str, str](), None, 0
        try:
            form = await request.multipart()
            for _ in range(_MOST_FIELDS):
                if not isinstance(part := await self._unless_stalled(form.next()), BodyPartReader):
                    break
                if part.name != "file" or filename is not None:
                    value = await anext(self._chunks(part, _FORM_BYTES), b"")
                    if not part.at_eof() or part.name == "file":
                        raise invalid("The form must have one file, in the field file, and short fields beside it.")
                    fields[str(part.name)] = value.decode(errors="replace")
                    continue
                filename = encodable(part.filename or "").replace("\0", "")
                async for data in self._chunks(part, b.CHUNK_BYTES):
                    await self._manager.call(ops.WRITE_UPLOAD, chunk(offset=size, data=data))
                    size += len(data)
            else:
                raise invalid(f"The form has more than {_MOST_FIELDS} fields.")
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
            raise invalid(f"The form cannot be read: {' '.join(str(error).split())[:200]}") from None
        if filename is None:
            raise invalid("file is required.", "file")
        if fields.get("purpose") != "batch":
            raise invalid(f"purpose must be 'batch', not {shown(fields.get('purpose'))}.", "purpose")
        expiry = {
            name[14:-1]: _number_or_text(True, text)
            for name, text in fields.items()
            if name.startswith("expires_after[")
        }
        expires_after = codec.read_strictly(expiry, b.Expiry, "expires_after") if expiry else None
        return b.UploadEnd(caller=caller, id=file_id, size=size, filename=filename, expires_after=expires_after)

    async def _chunks(self, part: BodyPartReader, size: int) -> AsyncIterator[bytes]:
        while not part.at_eof():
            chunk = bytearray()
            while len(chunk) < size and not part.at_eof():
                chunk += await self._unless_stalled(part.read_chunk(min(size, _PIECE_BYTES)))
            yield bytes(chunk)

    async def _download(self, request: web.Request, caller: b.Caller | None = None) -> web.StreamResponse:
        caller, file_id = caller or self._keyring.caller(request), request.match_info["id"]
        file = await self._manager.call(ops.GET_FILE, b.OwnedId(caller=caller, id=file_id))
        disposition = f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}"
        response = web.StreamResponse(
            headers={"Content-Type": "application/octet-stream", "Content-Disposition": disposition}
        )
        response.content_length, sent = file.bytes, 0
        with self._transfer(caller):
            try:
                while sent < file.bytes:
                    chunk = await self._manager.call(
                        ops.READ_FILE, b.ChunkQuery(caller=caller, id=file_id, offset=sent)
                    )
                    if not chunk.data:
                        raise PoolError(Code.INTERNAL_ERROR, "The file is shorter on disk than it was written.")
                    await response.prepare(request)
                    await self._unless_stalled(response.write(chunk.data))
                    sent += len(chunk.data)
            except (PoolError, ConnectionError):
                if not response.prepared:
                    raise
                # The status has been sent, so only a broken connection can tell that the file is not whole.
                if request.transport:
                    request.transport.abort()
        return response

    async def _unless_stalled(self, step: Awaitable[T]) -> T:
        timeout_s = self._config().client_stall_timeout_s
        try:
            return await within(step, timeout_s)
        except TimeoutError:
            raise invalid(f"The transfer stood still for {timeout_s:g} s.") from None

    @contextmanager
    def _transfer(self, caller: b.Caller) -> Iterator[None]:
        if self._transfers[caller.key] >= _TRANSFERS_FOR_A_KEY or self._transfers.total() >= _TRANSFERS:
            raise PoolError(Code.WORKER_BUSY, "Too many files are being transferred. Try again.")
        self._transfers[caller.key] += 1
        try:
            yield
        finally:
            self._transfers -= Counter([caller.key])


def _number_or_text(is_number: bool, text: str) -> int | str:
    return int(text) if is_number and text.isascii() and text.isdecimal() and len(text) < 10 else text
