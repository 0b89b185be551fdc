"""An etcd lease, and how long it is sure to last by the local clock."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Self

from poold.store.etcd.client import NOT_FOUND, RETRY_PAUSE_S, EtcdClient, EtcdError, EtcdRefusal

# Allows for clocks that run at different rates.
_TRUSTED_SHARE = 0.95
# Leaves room to try every member while etcd elects a leader of its own.
_RENEWALS_PER_LEASE = 6
_ANSWER_S = 1


class EtcdLease:
    def __init__(self, client: EtcdClient, lease_id: str, length_s: float, asked_at: float) -> None:
        self.id = lease_id
        self._client = client
        self._length_s = length_s
        # etcd starts counting no earlier than it was asked to.
        self._asked_at = asked_at

    @classmethod
    async def grant(cls, client: EtcdClient, length_s: float) -> Self:
        asked_at = time.monotonic()
        reply = await client.call_once("lease/grant", {"TTL": math.ceil(length_s)})
        return cls(client, reply["ID"], length_s, asked_at)

    @property
    def left_s(self) -> float:
        return self._asked_at + self._length_s * _TRUSTED_SHARE - time.monotonic()

    async def keep(self) -> None:
        """Renew the lease, and return once it is gone or may be."""
        interval = self._length_s / _RENEWALS_PER_LEASE
        with suppress(TimeoutError):
            while self.left_s > 0:
                async with asyncio.timeout(self.left_s):
                    await asyncio.sleep(self._asked_at + interval - time.monotonic())
                    if not await self._renew(max(interval, _ANSWER_S)):
                        return

    async def revoke(self) -> None:
        try:
            await self._client.call("lease/revoke", {"ID": self.id}, _ANSWER_S)
        except EtcdRefusal as refusal:
            if refusal.grpc_code != NOT_FOUND:
                raise

    async def _renew(self, timeout: float) -> bool:
        while True:
            asked_at = time.monotonic()
            try:
                reply = await self._client.call_once("lease/keepalive", {"ID": self.id}, timeout)
            except EtcdError:
                await asyncio.sleep(RETRY_PAUSE_S)
                continue
            # A lease that has run out by the local clock stays lost, even if etcd renews it.
            if int(reply.get("TTL", 0)) <= 0 or self.left_s <= 0:
                return False
            self._asked_at = asked_at
            return True
