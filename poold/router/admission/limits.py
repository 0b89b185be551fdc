"""Each key's limits on requests and tokens per minute."""

import math

from poold.domain.access import KeySpec
from poold.domain.errors import Code, PoolError


class _Bucket:
    """A token bucket that holds a minute's allowance. It can go negative, since replies are counted after they end."""

    __slots__ = ("_at", "left", "limit")

    def __init__(self, limit: int, now: float) -> None:
        self.limit = limit
        self.left = float(limit)
        self._at = now

    def refill(self, now: float) -> None:
        if now > self._at:
            self.left, self._at = min(self.left + (now - self._at) * self.limit / 60, self.limit), now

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

    def admit(self, key: KeySpec, tokens: int, now: float) -> tuple[bytes, PoolError | None]:
        """Take one request and an estimate of its tokens. Returns the headers, and the refusal if any."""
        wanted = ((b"requests", key.rpm, 1), (b"tokens", key.tpm, tokens))
        draws = [(unit, self._bucket(key, unit, limit, now), amount) for unit, limit, amount in wanted if limit]
        refusal = None
        for unit, bucket, _ in draws:
            if bucket.left < 1 and (wait_s := bucket.seconds_until(1)) > (refusal.retry_after_s if refusal else 0):
                message = f"The key {key.name!r} has used its {bucket.limit} {unit.decode()} per minute."
                refusal = PoolError(
                    Code.RATE_LIMIT_EXCEEDED,
                    f"{message} Try again in {math.ceil(wait_s)} s.",
                    retry_after_s=wait_s,
                )
        for _, bucket, amount in () if refusal else draws:
            bucket.left -= amount
        return b"".join(bucket.headers(unit) for unit, bucket, _ in draws), refusal

    def correct(self, key: KeySpec, more_tokens: int, now: float) -> None:
        if key.tpm:
            self._bucket(key, b"tokens", key.tpm, now).left -= more_tokens

    def keep_only(self, names: set[str]) -> None:
        self._buckets = {held: bucket for held, bucket in self._buckets.items() if held[0] in names}

    def _bucket(self, key: KeySpec, unit: bytes, limit: int, now: float) -> _Bucket:
        bucket = self._buckets.get((key.name, unit))
        if bucket is None or bucket.limit != limit:
            bucket = self._buckets[key.name, unit] = _Bucket(limit, now)
        bucket.refill(now)
        return bucket
