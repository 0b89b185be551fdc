"""Each key's limits on requests and tokens per minute."""

import asyncio
import math

from poold.domain.access import KeySpec
from poold.domain.errors import Code, PoolError
from poold.util.tasks import ChangeSignal

# A request waits for its key's other requests only while they keep ending.
_LONGEST_STANDSTILL_S = 30
# The event loop's clock does not move for a shorter wait.
_TICK_S = 0.001
# Background work leaves this share of an allowance to its key's clients.
_KEPT_FOR_CLIENTS = 0.5


class _Bucket:
    """A token bucket that holds a minute's allowance. It can go negative, since one request may overdraw it."""

    __slots__ = ("_at", "free", "limit", "line", "reserved", "settled", "settled_at")

    def __init__(self, limit: int, now: float) -> None:
        self.limit = limit
        self.free = float(limit)
        """What is left if the requests in flight use all that they have reserved."""
        self.reserved = 0
        self.line = asyncio.Lock()
        self.settled = ChangeSignal()
        self.settled_at = self._at = now

    @property
    def left(self) -> float:
        return min(self.free + self.reserved, self.limit)

    def refill(self, now: float) -> None:
        if now > self._at:
            self.free, self._at = min(self.free + (now - self._at) * self.limit / 60, self.limit), now

    def seconds_until(self, amount: float) -> float:
        return max(amount - self.left, 0) * 60 / self.limit

    def headers(self, unit: bytes) -> bytes:
        return b"x-ratelimit-limit-%b: %d\r\nx-ratelimit-remaining-%b: %d\r\nx-ratelimit-reset-%b: %.3fs\r\n" % (
            (unit, self.limit, unit, max(self.left, 0), unit, self.seconds_until(self.limit))
        )


class Limits:
    """The buckets of all keys. Each router counts separately."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, bytes], _Bucket] = {}

    def must_wait(self, key: KeySpec, now: float) -> bool:
        """Whether the key's requests in flight may yet use all its tokens, or others already wait for them."""
        if not key.tpm:
            return False
        bucket = self._bucket(key, b"tokens", key.tpm, now)
        return bucket.left >= 1 and (bucket.free < 1 or bucket.line.locked())

    async def wait(self, key: KeySpec, patience_s: float) -> None:
        """Wait in line until it is known whether the key has tokens left, or until waiting is not worth it."""
        assert key.tpm
        clock = asyncio.get_running_loop().time
        began = clock()
        bucket = self._bucket(key, b"tokens", key.tpm, began)
        async with bucket.line:
            while True:
                bucket.refill(now := clock())
                until = min(max(began, bucket.settled_at) + _LONGEST_STANDSTILL_S, began + patience_s)
                if not bucket.free < 1 <= bucket.left or now >= until:
                    return
                await bucket.settled.next(max(min(until - now, (1 - bucket.free) * 60 / bucket.limit), _TICK_S))

    def admit(
        self, key: KeySpec, tokens: int, now: float, reserve: int = 0, *, only_spare: bool = False
    ) -> tuple[bytes, PoolError | None]:
        """Take one request and its prompt's tokens, and reserve more for its reply until `correct` is called.

        Returns the headers, and the refusal if any.
        """
        requests = self._bucket(key, b"requests", key.rpm, now) if key.rpm else None
        allowance = self._bucket(key, b"tokens", key.tpm, now) if key.tpm else None
        buckets = {unit: each for unit, each in ((b"requests", requests), (b"tokens", allowance)) if each}
        refusals = [
            _refusal(key, unit.decode(), bucket, needed)
            for unit, bucket in buckets.items()
            if bucket.free < (needed := max(bucket.limit * _KEPT_FOR_CLIENTS, 1) if only_spare else 1)
        ]
        if requests and not refusals:
            requests.free -= 1
        if allowance and not refusals:
            allowance.free -= tokens + reserve
            allowance.reserved += reserve
        headers = b"".join(bucket.headers(unit) for unit, bucket in buckets.items())
        return headers, max(refusals, key=lambda each: each.retry_after_s, default=None)

    def correct(self, key: KeySpec, more_tokens: int, now: float, reserved: int = 0) -> None:
        """A request has ended. `more_tokens` is what it used beyond the tokens that `admit` took."""
        if key.tpm:
            # The key's limit may have been changed since this request began.
            bucket = self._buckets.get((key.id, b"tokens")) or self._bucket(key, b"tokens", key.tpm, now)
            bucket.refill(now)
            reserved = min(reserved, bucket.reserved)
            bucket.free = min(bucket.free + reserved - more_tokens, bucket.limit)
            bucket.reserved -= reserved
            bucket.settled_at = now
            if bucket.line.locked():
                bucket.settled.announce()

    def keep_only(self, names: set[str]) -> None:
        self._buckets = {held: bucket for held, bucket in self._buckets.items() if held[0] in names}

    def _bucket(self, key: KeySpec, unit: bytes, limit: int, now: float) -> _Bucket:
        bucket = self._buckets.get((key.id, unit))
        if bucket is None:
            bucket = self._buckets[key.id, unit] = _Bucket(limit, now)
        bucket.refill(now)
        if bucket.limit != limit:
            # A higher limit gives its difference at once, and a lower one takes only what lies above it.
            bucket.free, bucket.limit = min(bucket.free + max(limit - bucket.limit, 0), limit), limit
        return bucket


def _refusal(key: KeySpec, unit: str, bucket: _Bucket, needed: float) -> PoolError:
    wait_s = bucket.seconds_until(needed)
    if wait_s:
        cause = f"has used its {bucket.limit} {unit} per minute. Try again in {math.ceil(wait_s)} s"
    else:
        cause = f"has requests in flight that may use all its {bucket.limit} {unit} per minute. Lower their max_tokens"
    return PoolError(
        Code.RATE_LIMIT_EXCEEDED, f"The key {key.name!r} {cause}.", retry_after_s=wait_s or (5 if needed == 1 else 0.5)
    )
