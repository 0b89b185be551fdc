"""Who is asking, and whether they are within their limits."""

import math
import time

from aiohttp import web

from poold.config.schema import Config, Role
from poold.domain.access import ADMIN, ANONYMOUS, FROM_CONFIG, KEY_PREFIX, KeySpec, hash_key
from poold.domain.errors import Code, PoolError
from poold.net.guard import presented_key, refuse_foreign_pages
from poold.router.table import RouteTable


class Keyring:
    """Keys are looked up by their hash, so the time that this takes says nothing about any of them."""

    def __init__(self, config: Config, table: RouteTable) -> None:
        self._table = table
        self._anonymous = KeySpec(name=ANONYMOUS)
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._fixed = {
            hash_key(secret): KeySpec(name=f"{FROM_CONFIG}:{place}")
            for place, secret in enumerate(config.router.api_keys, 1)
        }
        if config.router.admin_key:
            self._fixed.setdefault(hash_key(config.router.admin_key), KeySpec(name=ADMIN))

    def identify(self, request: web.BaseRequest) -> KeySpec:
        secret, made = presented_key(request), self._table.policy.keys
        digest = hash_key(secret)
        key = made.get(digest) or self._fixed.get(digest)
        if key is not None:
            if key.expires_at is not None and key.expires_at <= time.time():
                raise PoolError(Code.INVALID_API_KEY, "This API key has expired. Ask for a new one.")
            return key
        if not self._table.known:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "This router has not reached a manager yet. Try again.")
        # Clients send any text as a key where none is needed, but a revoked key must not pass for that.
        if self._config.router.api_keys or made or secret.startswith(KEY_PREFIX):
            message = "This API key is not known." if secret else "An API key is needed."
            raise PoolError(Code.INVALID_API_KEY, f"{message} Send a valid one as 'Authorization: Bearer ...'.")
        refuse_foreign_pages(request, self._config.address_of(Role.ROUTER)[0], self._config.router.cors_origins)
        return self._anonymous


class _Bucket:
    """Holds a minute's allowance, and refills evenly. It can be overdrawn, as replies are counted afterwards."""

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
    """Each router counts for itself."""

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
