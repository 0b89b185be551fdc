"""The table `[oidc]`: the sign-in provider, and what each of its groups makes of a person."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from attrs import field, frozen

from poold.domain import checks
from poold.domain.checks import FieldError, OneOf, positive
from poold.domain.quotas import Limits, team_name

_ANYONE = "*"
_BY_RANK = ("admin", "operator", "viewer", "member")


def _team_names(instance: object, attribute: Any, teams: dict[str, str]) -> None:
    for name in teams.values():
        team_name(instance, attribute, name)


@frozen(kw_only=True)
class OidcConfig:
    issuer: str | None = field(default=None, validator=checks.http_url)
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    groups_claim: str = "groups"
    roles: dict[str, Annotated[str, OneOf(lambda: _BY_RANK)]] = field(factory=dict)
    teams: dict[str, str] = field(factory=dict, validator=_team_names)
    leads: dict[str, str] = field(factory=dict, validator=_team_names)
    member_limits: Limits = Limits()
    recheck_days: float = field(default=30, validator=positive)

    def __attrs_post_init__(self) -> None:
        if not self.issuer and (self.client_id or self.roles):
            raise FieldError("issuer", "is required: the provider's URL, such as 'https://id.example.com'")
        if self.issuer and not self.client_id:
            raise FieldError("client_id", "is required")
        if self.issuer and not self.roles:
            raise FieldError("roles", 'is required, or nobody could sign in. An example is { staff = "member" }')

    def groups_in(self, claims: Mapping[str, Any]) -> tuple[str, ...]:
        """Those of a person's groups that this table names. A dot in the claim's name may lead into an object."""
        found: Any = claims
        for part in [self.groups_claim] if self.groups_claim in claims else self.groups_claim.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        groups = found if isinstance(found, list | dict) else [found]
        return tuple(each for each in self.roles | self.teams | self.leads if each in groups)

    def role_and_team(self, groups: Collection[str]) -> tuple[str | None, str | None]:
        """The highest role wins, and the first team in the file. Without a role, there is no entry."""

        def given_by(table: dict[str, str]) -> list[str]:
            return [table[group] for group in (*filter(groups.__contains__, table), _ANYONE) if group in table]

        role, led = min(given_by(self.roles), key=_BY_RANK.index, default=None), given_by(self.leads)
        team = next(iter(led + given_by(self.teams)), None)
        return "lead" if led and role == "member" else role, team
