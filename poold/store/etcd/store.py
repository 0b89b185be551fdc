"""The store of a pool with several managers, of which etcd elects one."""

import asyncio
import logging
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from ssl import SSLContext

from poold.domain.errors import PoolError, StartupError
from poold.store.errors import not_leading
from poold.store.etcd.client import EtcdClient, EtcdError, EtcdRefusal
from poold.store.etcd.election import Election
from poold.store.etcd.layout import Layout, StoreIdentity
from poold.store.etcd.tenure import Tenure
from poold.wire.term import Term

log = logging.getLogger(__name__)

_OUTAGE_PAUSE_S = 0.5


class EtcdStore:
    """A `Store`, except that a commit of over 1.5 MB is applied in parts however few its changes are."""

    def __init__(
        self,
        endpoints: Sequence[str],
        *,
        prefix: str = "/poold",
        lease_s: float = 6,
        ssl: SSLContext | None = None,
        user: str | None = None,
        password: str | None = None,
    ) -> None:
        self._client = EtcdClient(endpoints, ssl, user, password)
        self.election = Election(self._client, Layout(prefix.rstrip("/")), lease_s)
        self._leader_url: str | None = None

    async def open(self) -> None:
        self._client.open()

    async def lead(self, url: str) -> Term:
        reported = None
        while True:
            try:
                tenure = await self._campaign(url)
            except EtcdError as error:
                # The members' errors vary during one outage, so it is logged only once.
                problem = error.reason if isinstance(error, EtcdRefusal) else "outage"
                if problem != reported:
                    log.warning("Waiting for etcd. %s", error)
                reported = problem
                await asyncio.sleep(_OUTAGE_PAUSE_S)
                continue
            if reported:
                log.info("etcd answers again.")
                reported = None
            if tenure:
                return tenure.term

    @property
    def leading(self) -> bool:
        return self.election.tenure is not None and self.election.tenure.holds

    async def deposed(self) -> None:
        if self.election.tenure:
            await self.election.tenure.ended()

    @property
    def leader_url(self) -> str | None:
        return self._leader_url

    async def read_range(self, start: str = "", end: str | None = None, limit: int | None = None) -> dict[str, bytes]:
        return await self._tenure().read_range(start, end, limit)

    async def read_keys(self, keys: Collection[str]) -> dict[str, bytes]:
        return await self._tenure().read_keys(keys)

    async def commit(self, changes: Mapping[str, bytes | None], *, essential: bool = False) -> None:
        await self._tenure().commit(changes)

    async def close(self) -> None:
        try:
            with suppress(PoolError):  # The lease then runs out by itself.
                await self.election.resign()
        finally:
            await self._client.close()

    async def _campaign(self, url: str) -> Tenure | None:
        """Claim the lead if it is free, or else wait for a change."""
        await self.election.resign()
        seen = await self.election.snapshot()
        # This manager's own URL is left over from before it was killed, so calls must not be forwarded there.
        self._leader_url = None if seen.leader_url in ("", url) else seen.leader_url
        if seen.leader_url is not None:
            await self.election.wait_for_change(seen)
            return None
        identity = seen.identity or StoreIdentity(uuid.uuid4().hex)
        if identity.half_copied:
            raise StartupError(f"{self.election.layout.title} is a copy that was interrupted. Run the copy again.")
        return await self.election.claim(seen, url, identity)

    def _tenure(self) -> Tenure:
        if not self.election.tenure:
            raise not_leading()
        return self.election.tenure
