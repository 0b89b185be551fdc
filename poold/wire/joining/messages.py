"""Invitations, certificates, and the list of the hosts that have joined."""

import base64
import zlib

from attrs import field, frozen

from poold.domain import checks, codec
from poold.domain.errors import PoolError, invalid

_TOKEN_PREFIX = "poold-"


@frozen(kw_only=True)
class InviteRequest:
    expires_s: float = field(
        default=3600, validator=checks.must_be("above 0 and at most 30 days", lambda s: 0 < s <= 30 * 86_400)
    )


@frozen(kw_only=True)
class Invite:
    token: str = field(repr=False)
    """One host can use it once, with `poold join`."""
    expires_at: float


@frozen(kw_only=True)
class JoinToken:
    managers: tuple[str, ...]
    authority: str
    """The certificate of the pool's CA, so that the host trusts nothing else from its first byte on."""
    secret: str = field(repr=False)

    def encode(self) -> str:
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(zlib.compress(codec.to_json(self))).decode().rstrip("=")

    @staticmethod
    def decode(text: str) -> "JoinToken":
        """zlib's checksum finds a token that was not copied whole."""
        try:
            packed = base64.urlsafe_b64decode(text.removeprefix(_TOKEN_PREFIX) + "==")
            return codec.from_json(zlib.decompress(packed), JoinToken)
        except (ValueError, zlib.error, PoolError):
            raise invalid("This token is incomplete or altered. Copy all that `poold invite` has printed.") from None


@frozen(kw_only=True)
class CertificateRequest:
    public_key: str
    """In PEM. The private key never leaves its host."""


@frozen(kw_only=True)
class JoinRequest(CertificateRequest):
    token: str = field(repr=False)
    id: str = field(validator=checks.name)
    may_rename: bool = False
    """Nobody has chosen the id, so it gets a number if it is taken."""
    host: str
    port: int = field(validator=checks.port)
    """Where its worker will listen. Meanwhile, it answers there with `public_key`."""


@frozen(kw_only=True)
class HostCertificate:
    id: str = ""
    chain: str
    """The host's certificate and that of the CA, in PEM."""


@frozen(kw_only=True)
class Roster:
    authority: str = ""
    """The CA's certificate. Empty until the first invitation."""
    hosts: dict[str, str] = field(factory=dict)
    """The ids of the hosts that have joined, by the fingerprints of their keys. Any other is revoked."""
    forgotten: dict[str, str] = field(factory=dict)
    """As in `Forgotten`."""
    version: str = ""


@frozen
class Forgotten:
    seals: dict[str, str]
    """The manager's proofs that it has forgotten hosts, by the fingerprints of their keys."""


@frozen
class RosterQuery:
    version: str = ""
    """The reply waits for a few seconds while the roster has this version."""
