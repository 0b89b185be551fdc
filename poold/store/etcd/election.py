"""Reads who leads a store in etcd, and claims the lead if nobody does."""

from attrs import frozen

from poold.store.etcd.client import EtcdClient, decode, revision_of
from poold.store.etcd.layout import Layout, StoreIdentity, created_at, found_by, get, put, unchanged_since
from poold.store.etcd.lease import EtcdLease
from poold.store.etcd.tenure import REREAD_S, Tenure
from poold.wire.term import Term


@frozen
class StoreSnapshot:
    """A store at one revision."""

    revision: int
    # None when nobody leads, and empty while a copy holds the lead.
    leader_url: str | None
    identity: StoreIdentity | None
    has_data: bool


class Election:
    def __init__(self, client: EtcdClient, layout: Layout, lease_s: float) -> None:
        self.layout = layout
        self.tenure: Tenure | None = None
        self._client = client
        self._lease_s = lease_s
        self._lease: EtcdLease | None = None

    async def snapshot(self) -> StoreSnapshot:
        layout = self.layout
        any_data = {"request_range": layout.data_from(layout.data) | {"limit": 1, "keys_only": True}}
        reply = await self._client.call("kv/txn", {"success": [get(layout.leader), get(layout.identity), any_data]})
        leader, identity, data = found_by(reply)
        if data and not identity:
            raise layout.damaged("it has entries but no identity key")
        return StoreSnapshot(
            revision=revision_of(reply),
            leader_url=decode(leader, "value").decode(errors="replace") if leader else None,
            identity=StoreIdentity.parse(decode(identity, "value"), layout) if identity else None,
            has_data=bool(data),
        )

    async def wait_for_change(self, seen: StoreSnapshot) -> None:
        await self._client.wait_for_change(self.layout.leader, seen.revision, REREAD_S)

    async def claim(self, seen: StoreSnapshot, url: str, identity: StoreIdentity) -> Tenure | None:
        """Take the lead and set the store's identity, unless the store is no longer as it was seen."""
        layout = self.layout
        self._lease = lease = await EtcdLease.grant(self._client, self._lease_s)
        writes = [put(layout.leader, url.encode(), lease.id)]
        if identity != seen.identity:
            writes.append(put(layout.identity, identity.dump()))
        as_seen = [
            created_at(layout.leader, 0),
            unchanged_since(layout.identity, seen.revision),
            unchanged_since(layout.last_write, seen.revision),
        ]
        reply = await self._client.call_once("kv/txn", {"compare": as_seen, "success": writes})
        if reply.get("succeeded"):
            self.tenure = Tenure(self._client, layout, lease, Term(identity.store_id, revision_of(reply)))
        return self.tenure

    async def resign(self) -> None:
        """Undo the last claim, also one whose answer was lost.

        Its lease is not left to run out, because a restart of etcd gives every lease its full time again.
        """
        if self.tenure:
            self.tenure.end()
            await self.tenure.ended()
            self.tenure = None
        if self._lease:
            await self._lease.revoke()
            self._lease = None
