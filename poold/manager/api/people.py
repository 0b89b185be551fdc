"""Signs people in and out, and keeps their roles and teams as `[oidc]` says."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from poold.config.oidc import OidcConfig
from poold.domain.access import hash_key, is_reserved, new_secret
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, no_such
from poold.domain.quotas import PERSON
from poold.manager.api.spending import Spending
from poold.manager.state.audit import Cause
from poold.manager.state.keys import closing, retiring
from poold.manager.state.registry import Change, Registry
from poold.util.units import DAY_S
from poold.wire import messages as m
from poold.wire.access import people as p
from poold.wire.access.roles import CALLER, POOLD, AccessRole

if TYPE_CHECKING:
    from poold.auth.oidc import Provider

log = logging.getLogger(__name__)

_MOST_SESSIONS = 20
_MOST_AT_THE_PROVIDER = 64


class People:
    def __init__(self, registry: Registry, config: Callable[[], OidcConfig], spending: Spending) -> None:
        self._registry = registry
        self._table = registry.people
        self._config = config
        self._spending = spending
        self._known_provider: Provider | None = None
        self._at_the_provider = asyncio.Semaphore(_MOST_AT_THE_PROVIDER)

    def rules(self) -> p.PeopleRules | None:
        config = self._config()
        return (
            p.PeopleRules(limits=config.member_limits, recheck_s=config.recheck_days * DAY_S) if config.issuer else None
        )

    async def follow_config(self) -> None:
        """A changed table holds at once, for the groups that each person had at their last sign-in."""

        def plan(person_id: str) -> Iterable[Change]:
            person = self._table.get(person_id)
            return self._storing(self._placed(person)) if person and self._config().issuer else ()

        if not self._config().issuer:
            return
        for person in list(self._table.values()):
            if self._placed(person) != person:
                await self._registry.edit(partial(plan, person.id), essential=True)

    async def begin_sign_in(self, attempt: p.Attempt) -> p.SignInUrl:
        async with self._provider() as provider:
            return p.SignInUrl(await provider.sign_in_url(attempt))

    async def finish_sign_in(self, answer: p.ProviderAnswer) -> p.SessionSecret:
        async with self._provider() as provider:
            claims = await provider.claims(answer.attempt, answer.code)
        person_id, secret, now = hash_key(f"{claims['iss']} {claims['sub']}")[:16], new_secret(), time.time()
        name = held.name if (held := self._table.get(person_id)) else _name_in(claims)

        def plan() -> Iterable[Change]:
            held = self._table.get(person_id)
            person = held or p.Person(id=person_id, name=self._free_name(name, person_id), role=None)
            person = self._placed(evolve(person, groups=self._config().groups_in(claims)))
            if person.role is None:
                return self._storing(person) if held else ()
            if not held:
                self._table.check_room()
            sessions = [(digest, end) for digest, end in person.sessions.items() if end > now]
            sessions = [*sessions, (hash_key(secret), now + p.SESSION_S)][-_MOST_SESSIONS:]
            # A pool that people use must not open to everyone if `[oidc]` is removed.
            return *self._storing(evolve(person, signed_in_at=now, sessions=dict(sessions))), closing(self._registry)

        with self._registry.audit.caused_by(Cause(name, "a sign-in")):
            await self._registry.edit(plan, essential=True)
        if not ((person := self._table.get(person_id)) and person.role):
            why = f"none of their groups in the claim {shown(self._config().groups_claim)} has a role under [oidc]"
            log.warning("%s may not sign in, since %s. The claims are: %s.", name, why, shown(sorted(claims)))
            raise PoolError(Code.FORBIDDEN, f"{name} may not use this pool, since {why}. Ask its admin.")
        return p.SessionSecret(secret)

    async def sign_out(self, session: p.SessionSecret) -> m.Done:
        digest = hash_key(session.secret)

        def plan() -> Iterable[Change]:
            for person in (each for each in self._table.values() if digest in each.sessions):
                others = {each: end for each, end in person.sessions.items() if each != digest}
                yield self._table.change(person.id, evolve(person, sessions=others))

        await self._registry.edit(plan, essential=True)
        return m.Done(message="You are signed out.")

    async def list_people(self, _: m.Nothing) -> p.PersonList:
        caller, now, keys = CALLER.get(), time.time(), defaultdict[str, list[str]](list)
        for key in self._registry.keys.values():
            keys[key.person].append(key.name)
        people = tuple(
            p.PersonView(
                name=each.name,
                role=each.role,
                team=each.team,
                signed_in_at=each.signed_in_at,
                keys_stop_at=each.signed_in_at + self._config().recheck_days * DAY_S,
                sessions=sum(end > now for end in each.sessions.values()),
                keys=tuple(sorted(keys[each.id])),
                spending=self._spending.state((PERSON, each.id)),
                refusal=self._spending.why_spent(each.key.id, each.team),
            )
            for each in sorted(self._table.values(), key=lambda each: each.name)
            if caller.sees(each.team)
        )
        missing = sorted({each.team for each in people if each.team} - self._registry.teams.keys())
        fix = "so it has no limits. Make it with `poold teams set`"
        return p.PersonList(people, tuple(f"The team {name!r} from [oidc] is not defined, {fix}." for name in missing))

    async def remove(self, request: m.ByName) -> m.Done:
        def plan() -> Iterable[Change]:
            ids = {each.name: each.id for each in self._table.values()}
            if request.name not in ids:
                raise no_such("person named", request.name, ids)
            yield self._table.change(ids[request.name], None)
            for digest in self._keys_of(ids[request.name]):
                yield from retiring(self._registry, digest)

        await self._registry.edit(plan, essential=True)
        again = "They can sign in again for as long as the provider lets them."
        return m.Done(message=f"The sessions, keys and batches of {request.name} have ended. {again}")

    def _placed(self, person: p.Person) -> p.Person:
        role, team = self._config().role_and_team(person.groups)
        if role is None:
            return evolve(person, role=None, team=team, sessions={})
        return evolve(person, role=AccessRole(role), team=team)

    def _storing(self, person: p.Person) -> Iterator[Change]:
        """A person's keys are always in that person's team."""
        yield self._table.change(person.id, person)
        if (held := self._table.get(person.id)) and held.team != person.team:
            keys = self._registry.keys
            yield from (keys.change(at, evolve(keys[at], team=person.team)) for at in self._keys_of(person.id))

    def _keys_of(self, person_id: str) -> list[str]:
        return [digest for digest, key in self._registry.keys.items() if key.person == person_id]

    def _free_name(self, name: str, person_id: str) -> str:
        """People may choose their own user names, and must not pass for another actor in the audit."""
        keys = (key.name for key in self._registry.keys.values() if key.role != AccessRole.CLIENT)
        is_taken = is_reserved(name) or name in {POOLD.name, *keys, *(each.name for each in self._table.values())}
        return f"{name}-{person_id[:6]}" if is_taken else name

    @asynccontextmanager
    async def _provider(self) -> AsyncIterator["Provider"]:
        if not (config := self._config()).issuer:
            raise PoolError(Code.NOT_FOUND, "This pool has no sign-in. It needs [oidc] in its manager's config.")
        # Anybody can begin a sign-in.
        if self._at_the_provider.locked():
            raise PoolError(Code.RATE_LIMIT_EXCEEDED, "Too many sign-ins are under way. Try again.", retry_after_s=1)
        async with self._at_the_provider:
            if self._known_provider is None or self._known_provider.config != config:
                self._known_provider = await asyncio.to_thread(_load_provider, config)
            yield self._known_provider


def _load_provider(config: OidcConfig) -> "Provider":
    # A pool without sign-in saves the memory of the libraries.
    from poold.auth.oidc import Provider

    return Provider(config)


def _name_in(claims: Mapping[str, Any]) -> str:
    """An address that the provider has not verified could be someone else's."""
    email = claims.get("email") if claims.get("email_verified") not in (False, "false") else None
    text = str(email or claims.get("preferred_username") or claims["sub"])
    return re.sub(r"^\W|[^\w.@+-]", "_", text)[:100] or "_"
