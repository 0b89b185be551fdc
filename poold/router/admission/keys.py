"""Finds the API key that a request presents."""

import time

from aiohttp import web

from poold.config.schema import Config, Role
from poold.domain.access import ADMIN, ANONYMOUS, FROM_CONFIG, KEY_PREFIX, KeySpec, KeyView, hash_key, id_of_secret
from poold.domain.errors import Code, PoolError
from poold.net.server.guard import other_key, presented_key, refuse_foreign_pages
from poold.router.table import RouteTable
from poold.wire.batches import Caller


class Keyring:
    """Keys are looked up by their hash, so the lookup's timing reveals nothing about a key."""

    def __init__(self, config: Config, table: RouteTable) -> None:
        self._table = table
        self._anonymous = KeySpec(name=ANONYMOUS)
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        names = {secret: f"{FROM_CONFIG}:{id_of_secret(secret)[:8]}" for secret in config.router.api_keys}
        if config.router.admin_key:
            names.setdefault(config.router.admin_key, ADMIN)
        self._fixed = {hash_key(secret): KeyView(name=name, id=id_of_secret(secret)) for secret, name in names.items()}

    def identify(self, request: web.BaseRequest) -> KeySpec:
        secret, made = presented_key(request), self._table.policy.keys
        key = self._find(secret)
        if key is None and (other := other_key(request)):
            key, secret = self._find(other), secret if secret.startswith(KEY_PREFIX) else other
        if key is not None:
            if key.expires_at is not None and key.expires_at <= time.time():
                raise PoolError(Code.INVALID_API_KEY, "This API key has expired. Ask for a new one.")
            return key
        self._table.check_known()
        # An open router accepts any text as a key, since clients must send one. A revoked poold key is still refused.
        if self._config.router.api_keys or made or secret.startswith(KEY_PREFIX):
            message = "This API key is not known." if secret else "An API key is needed."
            raise PoolError(Code.INVALID_API_KEY, f"{message} Send a valid one as 'Authorization: Bearer ...'.")
        refuse_foreign_pages(request, self._config.address_of(Role.ROUTER)[0], self._config.router.cors_origins)
        return self._anonymous

    def caller(self, request: web.BaseRequest) -> Caller:
        return Caller.of(self.identify(request))

    def _find(self, secret: str) -> KeySpec | None:
        digest = hash_key(secret)
        return self._table.policy.keys.get(digest) or self._fixed.get(digest)
