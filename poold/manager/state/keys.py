"""The stored keys: what a new one must not clash with, what is kept of an old secret, and the keys of config files."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from heapq import nsmallest
from ipaddress import ip_network
from secrets import token_hex

from attrs import evolve

from poold.domain.access import (
    ADMIN,
    ANONYMOUS,
    IMPORTED,
    Charge,
    ImportedKey,
    KeySpec,
    KeyView,
    RetiredSecret,
    hint_of_hash,
    is_reserved,
)
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.quotas import today
from poold.manager.state.records import ROUTERS, AccessRecord
from poold.manager.state.registry import Change, Registry
from poold.manager.state.seals import key_seal
from poold.wire.daemons import Submission

_SECRETS_REMEMBERED = 10_000
_RESERVED_FOR = {ADMIN: "the admin key", ANONYMOUS: "clients without a key"}


class KeyClaims:
    """The names and the networks that keys hold."""

    def __init__(self, keys: Iterable[KeyView], teams: Collection[str]) -> None:
        self._teams = teams
        self._holders = {claim: key for key in keys for claim in _claims_of(key)}

    def add(self, key: KeyView) -> None:
        """Raises `PoolError` if the key cannot stand beside the others."""
        if key.team and key.team not in self._teams:
            hint = did_you_mean(key.team, self._teams) or " Make it first, with `poold teams set`."
            raise invalid(f"There is no team {shown(key.team)}.{hint}", "team")
        if is_reserved(key.name):
            message = f"The name {key.name!r} is reserved for the usage of {_RESERVED_FOR.get(key.name, 'api_keys')}."
            raise PoolError(Code.ALIAS_EXISTS, f"{message} Choose another name.", param="name")
        if self._holders.get(key.name, key).id != key.id:
            message = f"The name {key.name!r} is taken. Revoke that key first, or choose another name."
            raise PoolError(Code.ALIAS_EXISTS, message, param="name")
        for claim in _claims_of(key):
            if (holder := self._holders.get(claim, key)).id != key.id:
                raise PoolError(Code.ALIAS_EXISTS, f"The key {holder.name!r} already has {claim}.", param="networks")
        self._holders |= dict.fromkeys(_claims_of(key), key)


def _claims_of(key: KeySpec) -> list[object]:
    return [key.name, *map(ip_network, key.networks)]


def new_key(registry: Registry, digest: str, given: ImportedKey, ids: Collection[str], now: float) -> KeyView:
    """A secret that comes back is the key that it was, with the usage that it had. `ids` are those of present keys."""
    old = registry.retired.get(digest)
    key_id = old.key_id if old and old.key_id not in ids else token_hex(8)
    return KeyView(**given.settings(), id=key_id, created_at=now, hint=hint_of_hash(digest))


def adding(registry: Registry, digest: str, key: KeyView, given: ImportedKey) -> Iterator[Change]:
    yield registry.keys.change(digest, key)
    yield registry.retired.change(digest, None)
    if given.spent and digest not in registry.retired:
        nothing = Charge(day=today(), key=key.name, key_id=key.id, team=key.team, model=IMPORTED)
        yield registry.usage.change("", evolve(nothing, prompt_tokens=given.spent.tokens, cost=given.spent.cost))


def retiring(registry: Registry, digest: str, until: float = 0) -> Iterator[Change]:
    """It is remembered, so that a restore cannot bring it back, and an imported one does not count as no key."""
    key, retired = registry.keys[digest], registry.retired
    yield registry.keys.change(digest, None)
    seal = key_seal(registry, digest, key.created_at)
    yield retired.change(digest, RetiredSecret(key.id, until, key.is_imported, key.created_at, seal))
    if len(retired) >= _SECRETS_REMEMBERED:
        # A secret of poold's own is still refused, by its prefix.
        spare = (at for at, old in retired.items() if not old.is_imported and old.until < time.time())
        yield from (retired.change(at, None) for at in nsmallest(20, spare, key=lambda at: retired[at].created_at))


def closing(registry: Registry) -> Change:
    """Revoking the last key must not open the pool."""
    return registry.access.change(ROUTERS, AccessRecord(closed=True))


def merge_keys(
    registry: Registry, submissions: Mapping[str, Submission], teams: Collection[str], now: float
) -> tuple[list[Change], dict[str, list[str]]]:
    """As for other definitions, a key stays as it is while any file still has it so, and another is refused."""
    offers: dict[str, dict[str, ImportedKey]] = {}
    for node, submission in sorted(submissions.items()):
        for each in submission.keys:
            offers.setdefault(each.sha256 or "", {})[node] = each
    unread = registry.submissions.set_aside.keys() - submissions.keys()
    gone = {
        at for at, key in registry.keys.items() if key.sources and at not in offers and unread.isdisjoint(key.sources)
    }
    changes = [change for digest in gone for change in retiring(registry, digest)]
    if gone and len(gone) == len(registry.keys):
        changes.append(closing(registry))
    refusals: dict[str, list[str]] = {}
    staying = [key for digest, key in registry.keys.items() if digest not in gone] if offers else []
    claims, ids = KeyClaims(staying, teams), {key.id for key in staying}
    for digest, offered in offers.items():
        held, given = registry.keys.get(digest), next(iter(offered.values()))
        key, why = held, "Another file or the API defines that secret differently."
        if held is None or (held.sources and all(each.settings() != held.settings() for each in offered.values())):
            wanted = evolve(held, **given.settings()) if held else new_key(registry, digest, given, ids, now)
            try:
                claims.add(wanted)
                key = wanted
            except PoolError as error:
                why = error.message
        agreeing = tuple(node for node, each in offered.items() if key and each.settings() == key.settings())
        for node in offered.keys() - set(agreeing):
            refusal = f"The key {offered[node].name!r} from {submissions[node].place} is refused. {why}"
            refusals.setdefault(node, []).append(refusal)
        if key and held is None:
            ids.add(key.id)
            changes += adding(registry, digest, evolve(key, sources=agreeing, is_imported=True), given)
        elif key and key.sources and agreeing and (key is not held or key.sources != agreeing):
            changes.append(registry.keys.change(digest, evolve(key, sources=agreeing)))
    return changes, refusals
