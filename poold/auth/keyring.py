"""Finds out who has sent a request to a router."""

import base64
import time
from contextlib import suppress
from typing import Protocol

from aiohttp import web

from poold.auth.networks import NetworkKeys, Proxies
from poold.auth.sessions import SESSION_COOKIE, session_in
from poold.config.schema import Config, Role, RouterConfig
from poold.domain.access import ADMIN, ANONYMOUS, FROM_CONFIG, KEY_PREFIX, KeySpec, KeyView, hash_key, id_of_secret
from poold.domain.errors import Code, PoolError, session_ended
from poold.net.server.guard import is_loopback, other_key, presented_key, refuse_foreign_pages
from poold.wire.access.roles import CREDENTIAL, AccessRole, Permission, Principal
from poold.wire.batches import Caller
from poold.wire.routes import Policy

_HOW = "as 'Authorization: Bearer ...'"
_NEED_A_ROLE = "This route needs the admin key, or a key with a role that allows it."


class PolicySource(Protocol):
    policy: Policy

    def check_known(self) -> None: ...


class Keyring:
    """Keys are looked up by their hash, so the lookup's timing reveals nothing about a key."""

    def __init__(self, config: Config, table: PolicySource) -> None:
        self._table = table
        self._anonymous = KeySpec(name=ANONYMOUS)
        self._networks = table.policy, NetworkKeys(table.policy.keys.values())
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self.proxies = Proxies(config.router.trusted_proxies)
        self._own_keys = _keys_in(config.router)

    @property
    def config_keys(self) -> dict[str, KeyView]:
        """`api_keys` and `admin_key`, by their hashes."""
        return self._own_keys

    def identify(self, request: web.BaseRequest) -> KeySpec:
        """The key that a request to a model counts as."""
        if key := self._find(presented_key(request)):
            return key
        secrets = _secrets_in(request)
        if key := next(filter(None, map(self._find, secrets)), None):
            return key
        if not secrets and (session := session_in(request, self._config.router)):
            return self._of_session(session)
        self._table.check_known()
        # Clients must send some key, so unknown text counts as none. A key that has been revoked does not.
        if not any(each.startswith(KEY_PREFIX) or hash_key(each) in self._table.policy.retired for each in secrets):
            if not self._asks_clients_for_keys:
                refuse_foreign_pages(request, self._host, self._config.router.cors_origins)
                return self._anonymous
            if key := self._network_keys().key_for(request, self.proxies, self._config):
                return self._working(key)
        message = "This API key is not known." if secrets else "An API key is needed."
        raise PoolError(Code.INVALID_API_KEY, f"{message} Send a valid one {_HOW}.")

    def key_of(self, secret: str) -> KeySpec | None:
        """What a credential counts as that the router of a joined host has forwarded."""
        return self._find(secret) or (None if self._asks_clients_for_keys else self._anonymous)

    def caller(self, request: web.BaseRequest) -> Caller:
        return Caller.of(self.identify(request))

    def admit(self, request: web.BaseRequest, needs: Permission) -> Principal:
        """The gate of a router's listener."""
        if needs in (Permission.USE, Permission.OWN_KEYS):
            (caller := self._principal(self.identify(request), request)).require(needs)
            return caller
        # A browser may send a Basic password by itself, and any page in it has its address. So neither counts here.
        key = self._find(presented_key(request)) or self._find(other_key(request))
        if not presented_key(request) and (session := session_in(request, self._config.router)):
            key = self._of_session(session)
        if key is None or key.role == AccessRole.CLIENT:
            return self._without_a_role(request, needs, key)
        (caller := self._principal(key, request)).require(needs)
        return caller

    def _without_a_role(self, request: web.BaseRequest, needs: Permission, key: KeySpec | None) -> Principal:
        router = self._config.router
        if needs is Permission.READ_METRICS:
            if router.open_metrics or not (router.admin_key or self._asks_clients_for_keys):
                return self._principal(self._anonymous, request)
            problem = "The metrics need a viewer's key, unless open_metrics is set under [router]."
        elif self._asks_admins_for_keys:
            problem = f"{key.name!r} has the role client. {_NEED_A_ROLE}" if key else _NEED_A_ROLE
        else:
            refuse_foreign_pages(request, self._host)
            return Principal(name=ANONYMOUS, role=AccessRole.ADMIN, credential="no key", address=request.remote)
        raise PoolError(Code.INVALID_API_KEY, f"{problem} Send it {_HOW}.")

    def _principal(self, key: KeySpec, request: web.BaseRequest) -> Principal:
        return self.principal_of(key, self.proxies.client_of(request))

    def principal_of(self, key: KeySpec, address: str | None) -> Principal:
        return Principal(
            name=key.name,
            role=AccessRole(key.role),
            team=key.team,
            id=key.id,
            credential=_in_words(key),
            person=key.person if key.is_session else "",
            address=address,
        )

    def _find(self, secret: str) -> KeySpec | None:
        digest, policy = hash_key(secret), self._table.policy
        key = self.config_keys.get(digest) or policy.keys.get(digest)
        if key is None and (old := policy.retired.get(digest)) and old.until > time.time():
            key = policy.keys_by_id.get(old.key_id)
        if key is None and policy.people and (person := policy.sessions.get(digest)):
            key = person.key if person.sessions[digest] > time.time() else None
        return key and self._working(key)

    def _of_session(self, secret: str) -> KeySpec:
        if (key := self._find(secret)) is None:
            self._table.check_known()
            raise session_ended()
        return key

    def _working(self, key: KeySpec) -> KeySpec:
        if why := self._table.policy.why_stopped(key):
            raise PoolError(Code.INVALID_API_KEY, why)
        return key

    def _network_keys(self) -> NetworkKeys:
        if self._networks[0] is not (policy := self._table.policy):
            self._networks = policy, NetworkKeys(policy.keys.values())
        return self._networks[1]

    @property
    def _asks_clients_for_keys(self) -> bool:
        policy = self._table.policy
        return bool(self._config_asks_for_keys or policy.keys or policy.people_rules)

    @property
    def _config_asks_for_keys(self) -> bool:
        return bool(self._config.router.api_keys or self._config.keys or self._config.oidc.issuer)

    @property
    def _asks_admins_for_keys(self) -> bool:
        return bool(self._config.router.admin_key)

    @property
    def _host(self) -> str:
        return self._config.address_of(Role.ROUTER)[0]


class JoinedKeyring(Keyring):
    """That of a host which has joined by invitation. The manager's config counts here, and not the host's own."""

    @property
    def config_keys(self) -> dict[str, KeyView]:
        return self._table.policy.config_keys

    def admit(self, request: web.BaseRequest, needs: Permission) -> Principal:
        """The manager does not believe this host, so the caller's credential goes along with each call."""
        given = *_secrets_in(request), request.cookies.get(SESSION_COOKIE, "")
        CREDENTIAL.set(next(filter(self._find, given), ""))
        return super().admit(request, needs)

    @property
    def _config_asks_for_keys(self) -> bool:
        is_exposed = not (is_loopback(self._host) or self._config.node.insecure)
        return is_exposed or any(key.name != ADMIN for key in self.config_keys.values())

    @property
    def _asks_admins_for_keys(self) -> bool:
        return True


def _keys_in(config: RouterConfig) -> dict[str, KeyView]:
    keys = {
        hash_key(secret): KeyView(name=f"{FROM_CONFIG}:{id_of_secret(secret)[:8]}", id=id_of_secret(secret))
        for secret in config.api_keys
    }
    if secret := config.admin_key:
        keys[hash_key(secret)] = KeyView(name=ADMIN, id=id_of_secret(secret), role=AccessRole.ADMIN)
    return keys


def _secrets_in(request: web.BaseRequest) -> list[str]:
    return list(filter(None, (presented_key(request), other_key(request), _basic_password(request))))


def _in_words(key: KeySpec) -> str:
    if key.is_session:
        return f"the session of {key.name}"
    return "the admin key" if key.name == ADMIN else f"the key {key.name}"


def _basic_password(request: web.BaseRequest) -> str:
    """For clients that take only a URL, as in http://any:KEY@host."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(encoded).decode().partition(":")[2]
    return ""
