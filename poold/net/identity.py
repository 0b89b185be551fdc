"""A daemon's certificate from the pool's own CA, with which it calls others and is called."""

import os
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from poold.config.schema import Config, Standing
from poold.domain.errors import Code, PoolError, StartupError

_DOMAIN = ".poold.internal"
HOST_NAME = f"host{_DOMAIN}"
"""Every certificate of the pool has this name."""
TRUSTED_NAME = f"manager{_DOMAIN}"
"""Only those of managers, and of daemons with the cluster token, have this one too."""
_TLS_HANDSHAKE = b"\x16"


class HostIdentity:
    def __init__(self, config: Config, standing: Standing) -> None:
        """Raises `StartupError`."""
        self.node_id = config.node.id
        self.has_joined = standing is Standing.JOINED
        self.hosts: Mapping[str, str] = {}
        """As in `Roster`."""
        self.to_workers = expecting(HOST_NAME, lambda: self._calling)
        self.to_managers = expecting(TRUSTED_NAME, lambda: self._calling)
        self._path = config.identity_file(standing)
        self.load()

    @staticmethod
    def of(config: Config) -> "HostIdentity | None":
        return HostIdentity(config, config.standing) if config.standing else None

    def load(self) -> None:
        """New connections use what the file holds now."""
        serving, calling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # A host that is about to join has no certificate yet.
        serving.verify_mode = ssl.CERT_OPTIONAL
        try:
            for context in (serving, calling):
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.load_cert_chain(self._path, password="")
                context.load_verify_locations(self._path)
        except OSError as error:
            fix = "Join the pool again" if self.has_joined else "Remove it, and poold gets a new one"
            raise StartupError(f"{self._path} cannot be used: {error.strerror}. {fix}.") from None
        self._serving, self._calling = serving, calling

    def context_for(self, first_bytes: bytes, usual: ssl.SSLContext | None) -> ssl.SSLContext | None:
        """The pool's hosts share a port with callers that have the token. They ask for a name in `_DOMAIN`."""
        is_ours = first_bytes.startswith(_TLS_HANDSHAKE) and (usual is None or _DOMAIN.encode() in first_bytes)
        return self._serving if is_ours else usual

    def joined_host(self, certificate: Mapping[str, Any]) -> str | None:
        """The id that a verified certificate stands for, or None if it is a trusted daemon's."""
        if ("DNS", TRUSTED_NAME) in certificate["subjectAltName"]:
            return None
        if host := self.hosts.get(certificate["subject"][0][0][1]):
            return host
        raise forgotten()


def forgotten() -> PoolError:
    return PoolError(Code.FORBIDDEN, "The pool has forgotten this host. Join it again with a new invitation.")


class _Expecting(ssl.SSLContext):
    name: str
    latest: Callable[[], ssl.SSLContext]

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any) -> ssl.SSLObject:
        return self.latest().wrap_bio(incoming, outgoing, server_hostname=self.name)


def expecting(name: str, latest: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """A context for the event loop's clients. It checks for `name`, whatever address is called."""
    context = _Expecting(ssl.PROTOCOL_TLS_CLIENT)
    context.name, context.latest = name, latest
    return context


def write_identity(path: Path, pem: str) -> None:
    """The file holds the key, the certificate and the CA, so that one rename replaces them all."""
    draft = path.with_suffix(".draft")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as file:
        # `sudo poold join` writes it for the service's user.
        with suppress(PermissionError):
            os.fchown(file.fileno(), (folder := path.parent.stat()).st_uid, folder.st_gid)
        file.write(pem)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
