"""The keys that a store has in etcd, and the parts that transactions on them are made of."""

from typing import Self

import msgspec
from attrs import frozen

from poold.domain.errors import StartupError
from poold.store.base import FORMAT_VERSION
from poold.store.errors import newer_format
from poold.store.etcd.client import Json, encode


@frozen
class Layout:
    prefix: str

    @property
    def leader(self) -> bytes:
        """Holds the leader's URL, under its lease. The revision that created it is the term's number."""
        return f"{self.prefix}/leader".encode()

    @property
    def identity(self) -> bytes:
        return f"{self.prefix}/identity".encode()

    @property
    def last_write(self) -> bytes:
        """Names the latest write, so that one whose answer was lost can be read back."""
        return f"{self.prefix}/last-write".encode()

    @property
    def data(self) -> bytes:
        """The start of every key that is committed and loaded."""
        return f"{self.prefix}/data/".encode()

    def data_from(self, key: bytes) -> Json:
        return {"key": encode(key), "range_end": encode(self.data[:-1] + b"0")}  # "0" follows "/".

    @property
    def title(self) -> str:
        return f"The store under {self.prefix}/ in etcd"

    def damaged(self, why: str) -> StartupError:
        return StartupError(
            f"{self.title} is damaged: {why}. It was left untouched. "
            "Restore etcd from a snapshot, or delete the keys under that prefix to start empty."
        )


@frozen
class StoreIdentity:
    store_id: str
    half_copied: bool = False
    format: int = FORMAT_VERSION

    def dump(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def parse(cls, raw: bytes, layout: Layout) -> Self:
        try:
            # The format comes first, since a newer one may have other fields.
            match fields := msgspec.json.decode(raw):
                case {"format": int(version)} if version > FORMAT_VERSION:
                    raise newer_format(layout.title, version)
            return msgspec.convert(fields, cls)
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise layout.damaged("its identity key is unreadable") from error


def get(key: bytes) -> Json:
    return {"request_range": {"key": encode(key)}}


def put(key: bytes, value: bytes, lease: str = "0") -> Json:
    return {"request_put": {"key": encode(key), "value": encode(value), "lease": lease}}


def delete(key: bytes) -> Json:
    return {"request_delete_range": {"key": encode(key)}}


def created_at(key: bytes, revision: int) -> Json:
    """A key that does not exist was created at revision 0."""
    return {"key": encode(key), "target": "CREATE", "result": "EQUAL", "create_revision": revision}


def unchanged_since(key: bytes, revision: int) -> Json:
    return {"key": encode(key), "target": "MOD", "result": "LESS", "mod_revision": revision + 1}


def first(found: Json) -> Json:
    """The first key of a range, or an empty object."""
    item: Json = found.get("kvs", [{}])[0]
    return item


def found_by(transaction: Json) -> list[Json]:
    """The first key that each `get` of a transaction found."""
    return [first(response["response_range"]) for response in transaction["responses"]]
