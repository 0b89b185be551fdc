"""Who is calling, and what each role may do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, StrEnum

from attrs import frozen

from poold.domain.errors import Code, PoolError


class AccessRole(StrEnum):
    CLIENT = "client"
    MEMBER = "member"
    LEAD = "lead"
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


class Permission(Enum):
    """What a route needs. Each value continues the sentence "The role ... may not"."""

    NONE = "do what anyone may"
    USE = "use the models"
    OWN_KEYS = "have keys of its own"
    """Every role has this in a session. No key has it, or one that has leaked could outlive its revocation."""
    USE_PAGES = "use the dashboard"
    READ_KEYS = "see keys, teams and usage"
    MANAGE_KEYS = "make, change or revoke keys"
    READ_METRICS = "read the metrics"
    READ = "see the pool"
    OPERATE = "wake, sleep, stop, restart or drain"
    ADMINISTER = "change the pool, or read its secrets, prompts and files"
    CLUSTER = "do what daemons do among themselves"


_OF_CLIENTS = {Permission.NONE, Permission.USE}
_OF_MEMBERS = _OF_CLIENTS | {Permission.USE_PAGES}
_OF_VIEWERS = _OF_MEMBERS | {Permission.READ_KEYS, Permission.READ_METRICS, Permission.READ}

GRANTS = {
    AccessRole.CLIENT: _OF_CLIENTS,
    AccessRole.MEMBER: _OF_MEMBERS,
    AccessRole.LEAD: _OF_MEMBERS | {Permission.READ_KEYS, Permission.MANAGE_KEYS},
    AccessRole.VIEWER: _OF_VIEWERS,
    AccessRole.OPERATOR: _OF_VIEWERS | {Permission.OPERATE},
    AccessRole.ADMIN: set(Permission) - {Permission.CLUSTER, Permission.OWN_KEYS},
}


def roles_that_may(permission: Permission) -> str:
    return " or ".join(role for role, granted in GRANTS.items() if permission in granted)


@frozen(kw_only=True)
class Identity:
    name: str
    role: AccessRole
    team: str | None = None


@frozen(kw_only=True)
class Principal(Identity):
    """The caller of an operation. A router makes it from a credential, and the manager checks it again."""

    id: str = ""
    """That of the key. Unlike the name, it never passes to another."""
    credential: str = ""
    """What the caller has presented, in words, such as "the admin key"."""
    address: str | None = None
    person: str = ""
    """For a session, the person's id."""
    host: str = ""
    """For a host that has joined by invitation, its id. See `HOST_RIGHTS`."""

    def __str__(self) -> str:
        return f"{self.credential}, from {self.address}" if self.address else self.credential or self.name

    @property
    def is_admin(self) -> bool:
        return self.role is AccessRole.ADMIN

    def may(self, permission: Permission) -> bool:
        return bool(self.person) if permission is Permission.OWN_KEYS else permission in GRANTS[self.role]

    def require(self, permission: Permission) -> None:
        if permission is Permission.OWN_KEYS and not self.person:
            raise PoolError(
                Code.FORBIDDEN, "This route needs a person's session, and not a key. Sign in.", param="role"
            )
        if not self.may(permission):
            raise self.refusal(permission.value, roles_that_may(permission))

    def refusal(self, action: str, roles: str = AccessRole.ADMIN) -> PoolError:
        message = f"{self.name!r} has the role {self.role}, which may not {action}. That needs the role {roles}."
        return PoolError(Code.FORBIDDEN, message, param="role")

    def sees(self, team: str | None) -> bool:
        """Whether the keys and the usage of this team are shown to the caller."""
        return self.may(Permission.READ) or (team is not None and team == self.team)


POOLD = Principal(name="poold", role=AccessRole.ADMIN)
"""The caller of what a daemon does by itself."""

CALLER: ContextVar[Principal] = ContextVar("caller", default=POOLD)
"""For whom the present operation runs. A call to a manager carries it along."""

CREDENTIAL: ContextVar[str] = ContextVar("credential", default="")
"""The secret that the caller has given to the router of a joined host, whose word for `CALLER` does not count."""


@contextmanager
def acting_as(caller: Principal) -> Iterator[None]:
    token = CALLER.set(caller)
    try:
        yield
    finally:
        CALLER.reset(token)
