"""What routers enforce, made from the stored keys, people, teams and splits."""

import secrets
from collections.abc import Iterable

from poold.domain.access import (
    KeyView,
)
from poold.manager.state.records import ROUTERS, AccessRecord, PoolSecret
from poold.manager.state.registry import Change, Registry
from poold.wire.access.people import PeopleRules
from poold.wire.routes import Policy

_SALT = "cache-salt"


def policy_of(registry: Registry, people_rules: PeopleRules | None) -> Policy:
    # A key or a person whose team is set aside would escape that team's budget.
    unread = registry.teams.set_aside
    keys = {digest: key for digest, key in registry.keys.items() if key.team not in unread}
    if not keys and (registry.keys or registry.keys.set_aside or registry.access.get(ROUTERS, AccessRecord()).closed):
        # A router is closed while it knows a key. No secret has the empty hash.
        keys[""] = KeyView(name="closed")
    return Policy(
        keys=keys,
        splits={name: record.defined for name, record in registry.splits.items()},
        teams={name: record.defined for name, record in registry.teams.items()},
        salt_secret=registry.secrets.get(_SALT, PoolSecret("")).value,
        retired=dict(registry.retired),
        people={at: person for at, person in registry.people.items() if person.team not in unread},
        people_rules=people_rules,
    )


def missing_secrets(registry: Registry) -> Iterable[Change]:
    if _SALT not in registry.secrets:
        yield registry.secrets.change(_SALT, PoolSecret(secrets.token_hex(32)))
