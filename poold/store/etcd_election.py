"""Seeing who leads a store in etcd, and claiming the lead when nobody does."""

from attrs import frozen

from poold.domain.term import Term
from poold.store.etcd_gateway import Gateway, decode, revision_of
from poold.store.etcd_layout import Identity, Layout, created_at, found_by, get, put, unchanged_since
from poold.store.etcd_lease import Lease
from poold.store.etcd_tenure import REREAD_S, Tenure


@frozen
class Survey:
    """A store at one revision."""

    revision: int
    # None when nobody leads, and empty while a copy holds the lead.
    leader_url: str | None
    identity: Identity | None
    has_data: bool


class Election:
    def __init__(self, gateway: Gateway, layout: Layout, lease_s: float) -> None:
        self.layout = layout
        self.tenure: Tenure | None = None
        self._gateway = gateway
        self._lease_s = lease_s
        self._lease: Lease | None = None

    async def survey(self) -> Survey:
        layout = self.layout
        any_data = {"request_range": layout.data_from(layout.data) | {"limit": 1, "keys_only": True}}
        reply = await self._gateway.call("kv/txn", {"success": [get(layout.leader), get(layout.identity), any_data]})
        leader, identity, data = found_by(reply)
        if data and not identity:
            raise layout.damaged("it has entries but no identity key")
        return Survey(
            revision=revision_of(reply),
            leader_url=decode(leader, "value").decode(errors="replace") if leader else None,
            identity=Identity.parse(decode(identity, "value"), layout) if identity else None,
            has_data=bool(data),
        )

    async def wait_for_change(self, seen: Survey) -> None:
        await self._gateway.wait_for_change(self.layout.leader, seen.revision, REREAD_S)

    async def claim(self, seen: Survey, url: str, identity: Identity) -> Tenure | None:
        """Take the lead and set the store's identity, unless the store is no longer as it was seen."""
        layout = self.layout
        self._lease = lease = await Lease.grant(self._gateway, self._lease_s)
        writes = [put(layout.leader, url.encode(), lease.id)]
        if identity != seen.identity:
            writes.append(put(layout.identity, identity.dump()))
        as_seen = [
            created_at(layout.leader, 0),
            unchanged_since(layout.identity, seen.revision),
            unchanged_since(layout.last_write, seen.revision),
        ]
        reply = await self._gateway.call_once("kv/txn", {"compare": as_seen, "success": writes})
        if reply.get("succeeded"):
            self.tenure = Tenure(self._gateway, layout, lease, Term(identity.store_id, revision_of(reply)))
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
