"""The interface of the SQLite and etcd stores."""

from collections.abc import Collection, Mapping
from typing import Protocol

from poold.wire.term import Term

FORMAT_VERSION = 1


class Store(Protocol):
    """Text keys with byte values, which only the leading manager reads and writes.

    A store that is damaged or of a newer format raises `StartupError` and is left untouched. Every other
    failure is a `PoolError` with the code `manager_unavailable`.
    """

    async def open(self) -> None:
        """Check what can be checked without the network."""

    async def lead(self, url: str) -> Term:
        """Wait, through any outage, until this manager leads. The others then find it at `url`."""

    @property
    def leading(self) -> bool:
        """Whether the term is sure to hold at this moment, by the local clock."""

    async def deposed(self) -> None:
        """Wait until the term is over. `lead` may then be called again."""

    @property
    def leader_url(self) -> str | None:
        """Where another manager leads, as last seen while waiting in `lead`."""

    async def read_range(self, start: str = "", end: str | None = None, limit: int | None = None) -> dict[str, bytes]:
        """The first `limit` entries from `start` up to but not including `end`, in the order of their keys."""

    async def read_keys(self, keys: Collection[str]) -> dict[str, bytes]:
        """Those of these entries that exist."""

    async def commit(self, changes: Mapping[str, bytes | None], *, essential: bool = False) -> None:
        """Write durably, where None deletes. Up to 100 changes are atomic; more are applied in order.

        If this raises while the term goes on, nothing of an atomic commit was written. Where that cannot
        be known, the term ends, so that the next one starts from what the store really holds.

        An essential commit draws on the reserve of a local disk that is full.
        """

    async def close(self) -> None:
        """Give up the lead, so that another manager takes over at once."""
