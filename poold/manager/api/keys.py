"""The operations on API keys. A lead reaches only those of their own team, and a member only their own."""

import secrets
import time
from collections.abc import Collection, Iterable

from attrs import asdict, evolve, fields_dict

from poold.domain import codec
from poold.domain.access import (
    KeyReply,
    KeyRequest,
    KeySpec,
    KeyView,
    NewKey,
    hash_key,
    new_secret,
    without_keys,
)
from poold.domain.errors import Code, PoolError, invalid, no_such, session_ended
from poold.domain.quotas import KEY, key_id_for
from poold.manager.api.doubts import Doubts, first_few
from poold.manager.api.spending import Spending
from poold.manager.cluster.controller import Controller
from poold.manager.state.audit import Cause
from poold.manager.state.definitions import check_not_from_a_file, check_version
from poold.manager.state.keys import KeyClaims, adding, closing, new_key, retiring
from poold.manager.state.records import ROUTERS
from poold.manager.state.registry import Change, Registry
from poold.util.units import plural
from poold.wire import messages as m
from poold.wire.access.people import OwnKeyRequest, Person
from poold.wire.access.roles import CALLER
from poold.wire.access.spending import KeyChange, KeyRotation
from poold.wire.routes import Revocations

_MOST_OF_A_PERSON = 20
_YEAR_10000_S = 253_402_300_800
# These reach beyond a team's own allowance.
_ONLY_BY_ADMINS = ("role", "priority", "networks", "secret", "sha256", "spent")


class Keys:
    def __init__(self, registry: Registry, controller: Controller, spending: Spending) -> None:
        self._registry = registry
        self._table = registry.keys
        self._controller = controller
        self._spending = spending

    async def create(self, request: KeyRequest) -> NewKey:
        if not CALLER.get().is_admin:
            request = evolve(request, team=request.team or CALLER.get().team)
        _check_may_manage(request)
        secret = None if request.sha256 else request.secret or new_secret()
        digest = hash_key(secret) if secret else request.sha256 or ""

        def plan() -> Iterable[Change]:
            if held := self._table.get(digest):
                raise PoolError(Code.ALIAS_EXISTS, f"The key {held.name!r} already has this secret.")
            self._table.check_room()
            owner = request.name.partition("/")[0]
            if not CALLER.get().is_admin and any(each.name == owner for each in self._registry.people.values()):
                message = f"A key named {request.name!r} would pass for one of {owner}'s. Choose another name."
                raise PoolError(Code.ALIAS_EXISTS, message, param="name")
            key = new_key(self._registry, digest, request, {each.id for each in self._table.values()}, time.time())
            self._check(key)
            key = evolve(
                key, hint=_hint_of(secret) if secret else key.hint, is_imported=bool(request.secret or request.sha256)
            )
            return adding(self._registry, digest, key, request)

        await self._registry.edit(plan)
        return NewKey(**asdict(self._reply(request.name), recurse=False), key=secret)

    async def create_own(self, request: OwnKeyRequest) -> NewKey:
        secret = new_secret()

        def plan() -> Iterable[Change]:
            person = self._person()
            if len(self._own()) >= _MOST_OF_A_PERSON:
                raise invalid(f"You already have {_MOST_OF_A_PERSON} keys. Revoke one first.")
            self._table.check_room()
            key = KeyView(
                **asdict(evolve(request, name=_own_name(person, request.name)), recurse=False),
                id=key_id_for(person.id, secrets.token_hex(8)),
                team=person.team,
                created_at=time.time(),
                hint=_hint_of(secret),
            )
            self._check(key)
            yield self._table.change(hash_key(secret), key)

        await self._registry.edit(plan)
        return NewKey(**asdict(self._table[hash_key(secret)], recurse=False), key=secret)

    async def list_own(self, _: m.Nothing) -> m.KeyList:
        keys = sorted(self._own().values(), key=lambda key: key.name)
        spending = (self._spending.state((KEY, key.id)) for key in keys)
        return m.KeyList(tuple(keys), tuple(filter(None, spending)), (), self._refusals(keys))

    async def delete_own(self, request: m.ByName) -> m.Done:
        name = _own_name(self._person(), request.name)
        await self._registry.edit(lambda: retiring(self._registry, _digest_in(self._own(), name)), essential=True)
        return m.Done(message=f"{name} is revoked.")

    async def change(self, request: KeyChange) -> KeyReply:
        version = (changes := dict(request.changes)).pop("version", None)
        if changes.get("name", request.name) != request.name:
            raise invalid("name cannot change, since usage is counted under it. Make a new key.", "name")

        def plan() -> Iterable[Change]:
            held = self._table[digest := self._digest_to_edit(request.name)]
            check_version(request.name, held, version)
            known = codec.write(KeySpec(**held.settings()))
            fields = {
                name: value for name, value in (known | changes).items() if value is not None or name not in known
            }
            key = evolve(held, **codec.read_strictly(fields, KeySpec).settings())
            _check_may_manage(key)
            self._check(key)
            yield self._table.change(digest, key)

        await self._registry.edit(plan)
        return self._reply(request.name)

    async def rotate(self, request: KeyRotation) -> NewKey:
        secret, now, retired = new_secret(), time.time(), self._registry.retired

        def plan() -> Iterable[Change]:
            held = self._table[digest := self._digest_to_edit(request.name)]
            # At most two secrets work at a time, so that a rotation without overlap shuts out whoever had any.
            for at, old in retired.items():
                if old.key_id == held.id:
                    yield retired.change(at, evolve(old, until=0))
            yield from retiring(self._registry, digest, request.overlap_s and now + request.overlap_s)
            key = evolve(held, hint=_hint_of(secret), is_imported=False, rotated_at=now)
            yield self._table.change(hash_key(secret), key)

        await self._registry.edit(plan, essential=True)
        return NewKey(**asdict(self._reply(request.name), recurse=False), key=secret)

    async def list_keys(self, _: m.Nothing) -> m.KeyList:
        keys, doubts = sorted(self._visible().values(), key=lambda key: key.name), self._doubts()
        spending = (self._spending.state((KEY, key.id)) for key in keys)
        warnings = first_few(each for key in keys for each in doubts.about_key_models(key))
        described = (evolve(key, sources=self._registry.describe(key.sources)) if key.sources else key for key in keys)
        return m.KeyList(tuple(described), tuple(filter(None, spending)), warnings, self._refusals(keys))

    async def delete(self, request: m.ByName) -> m.Done:
        def plan() -> Iterable[Change]:
            yield from retiring(self._registry, self._digest_to_edit(request.name))
            if len(self._table) == 1:
                yield closing(self._registry)

        await self._registry.edit(plan, essential=True)
        note = "" if self._table else " It was the last key. Clients still need one, until you run `poold keys open`."
        return m.Done(message=f"{request.name} is revoked.{note}")

    async def keep_revoked(self, known: Revocations) -> m.Done:
        def plan() -> Iterable[Change]:
            if undone := known.undone_in(self._table):
                yield closing(self._registry)
            for digest in undone:
                yield from retiring(self._registry, digest)

        with self._registry.audit.caused_by(Cause(via="a router that knew of the revocation")):
            await self._registry.edit(plan, essential=True)
        return m.Done()

    async def open_access(self, _: m.Nothing) -> m.Done:
        def plan() -> Iterable[Change]:
            if count := len(self._table):
                raise invalid(f"The pool has {plural(count, 'key')}, so clients need one. Revoke every key first.")
            yield self._registry.access.change(ROUTERS, None)

        await self._registry.edit(plan)
        return m.Done(message="Routers without api_keys now serve clients that have no key.")

    def _refusals(self, keys: Iterable[KeyView]) -> dict[str, str]:
        policy = self._controller.feed.policy
        found = ((key, policy.why_stopped(key) or self._spending.why_spent(key.id, key.team)) for key in keys)
        return {key.name: why for key, why in found if why}

    def _check(self, key: KeyView) -> None:
        if (key.expires_at or 0) > _YEAR_10000_S:
            raise invalid("expires_at must be in seconds, and not in milliseconds.", "expires_at")
        teams: Collection[str] = self._registry.teams
        if key.person:
            person = self._registry.people.existing(key.person)
            if (key.role, key.networks, key.team) != ("client", (), person.team):
                raise invalid(f"This key belongs to {person.name}. It is in their team, and has no role or networks.")
            # `[oidc]` may name a team that is not defined.
            teams = [key.team or ""]
        rivals = (each for each in self._table.values() if each.networks or each.name == key.name)
        KeyClaims(rivals, teams).add(key)

    def _person(self) -> Person:
        if (person := self._registry.people.get(CALLER.get().person)) is None:
            raise session_ended()
        return person

    def _own(self) -> dict[str, KeyView]:
        person = self._person()
        return {digest: key for digest, key in self._table.items() if key.person == person.id}

    def _visible(self) -> dict[str, KeyView]:
        caller = CALLER.get()
        return {digest: key for digest, key in self._table.items() if caller.sees(key.team)}

    def _digest_to_edit(self, name: str) -> str:
        key = self._table[digest := _digest_in(self._visible(), name)]
        _check_may_manage(key)
        check_not_from_a_file(self._registry, name, key.sources)
        return digest

    def _reply(self, name: str) -> KeyReply:
        key = self._table[_digest_in(self._visible(), name)]
        return KeyReply(**asdict(key, recurse=False), warnings=tuple(self._doubts().about_key(key)))

    def _doubts(self) -> Doubts:
        return Doubts(self._registry, self._controller)


def _digest_in(keys: dict[str, KeyView], name: str) -> str:
    digests = {key.name: digest for digest, key in keys.items()}
    if name not in digests:
        raise no_such("key named", without_keys(name), digests)
    return digests[name]


def _own_name(person: Person, name: str) -> str:
    """Two people may both call a key "laptop"."""
    return f"{person.name}/{name.removeprefix(f'{person.name}/')}"


def _check_may_manage(key: KeySpec) -> None:
    caller, fields = CALLER.get(), fields_dict(type(key))
    if caller.is_admin:
        return
    if key.team is None or key.team != caller.team:
        raise caller.refusal("manage keys outside its own team")
    for name in _ONLY_BY_ADMINS:
        if name in fields and getattr(key, name) != fields[name].default:
            raise caller.refusal(f"manage a key that sets {name}")


def _hint_of(secret: str) -> str:
    """The end of a short secret would give away too much of it."""
    return secret[-4:] if len(secret) >= 20 else ""
