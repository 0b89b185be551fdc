"""The pool's CA: it invites hosts, gives them certificates, and says which of them still count."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from itertools import count
from typing import TYPE_CHECKING

from yarl import URL

from poold.config.schema import Config
from poold.domain.access import hash_key
from poold.domain.errors import Code, PoolError, invalid
from poold.manager.state.audit import Cause
from poold.manager.state.records import AUTHORITY, AUTHORITY_KEY, InviteRecord, JoinedHost, PoolSecret
from poold.manager.state.registry import Change, Registry
from poold.manager.state.seals import host_seal, is_genuine
from poold.net.server.guard import is_loopback
from poold.util.tasks import ChangeSignal, within
from poold.wire.joining import messages as j
from poold.wire.messages import ByWorker, Done

if TYPE_CHECKING:
    from poold.auth.certificates import Authority

_WATCH_S = 5
_CALL_BACK_S = 5
_RESTART_S = 60


class Invites:
    def __init__(self, registry: Registry, config: Callable[[], Config], url: str) -> None:
        """`url` is that of this manager."""
        self._registry = registry
        self._config = config
        self._url = url
        self._changes = ChangeSignal()
        self._roster = j.Roster()

    def publish(self) -> None:
        authority = self._registry.secrets.get(AUTHORITY, PoolSecret("")).value
        hosts = {each.fingerprint: host for host, each in self._registry.hosts.items()}
        forgotten = {at: seal.value for at, seal in self._registry.forgotten_hosts.items()}
        version = authority and hash_key(f"{authority} {sorted(hosts.items())} {len(forgotten)}")
        self._roster = j.Roster(authority=authority, hosts=hosts, forgotten=forgotten, version=version)
        self._changes.announce()

    async def watch(self, query: j.RosterQuery) -> j.Roster:
        with suppress(TimeoutError):
            await within(self._changes.until(lambda: self._roster.version != query.version), _WATCH_S)
        return self._roster

    async def invite(self, request: j.InviteRequest) -> j.Invite:
        authority, table = await self._authority(), self._registry.invites
        if not self._config().standing:
            # Now that there is a CA, this daemon restarts, which passes the call on to its successor.
            await asyncio.sleep(_RESTART_S)
            raise PoolError(Code.MANAGER_UNAVAILABLE, "The manager could not restart with TLS. Its log says why.")
        urls = [URL(each) for each in (self._url, *self._config().cluster.managers)]
        urls = [each for each in urls if not is_loopback(each.host or "")] or urls
        managers = dict.fromkeys(str(each.with_scheme("https").with_port(each.port)) for each in urls)
        token = j.JoinToken(managers=tuple(managers), authority=authority.certificate, secret=secrets.token_hex(16))
        invite = j.Invite(token=token.encode(), expires_at=time.time() + request.expires_s)

        def plan() -> Iterable[Change]:
            yield from (table.change(at, None) for at, each in table.items() if each.expires_at < time.time())
            yield table.change(hash_key(invite.token), InviteRecord(invite.expires_at))

        await self._registry.edit(plan)
        return invite

    async def join(self, request: j.JoinRequest) -> j.HostCertificate:
        """A join that fails leaves its token unused."""
        registry, digest, host = self._registry, hash_key(request.token), request.id
        self._check_open(digest)
        authority = await self._authority()
        chain = authority.chain_for(request.public_key, is_trusted=False)
        await _call_back(request)

        def plan() -> Iterable[Change]:
            nonlocal host
            self._check_open(digest)
            joined, host = JoinedHost(authority.fingerprint(request.public_key)), self._free_id(request)
            if joined in registry.hosts.values():
                raise invalid("Another host has this key.", "public_key")
            return registry.invites.change(digest, None), registry.hosts.change(host, joined)

        with registry.audit.caused_by(Cause(request.id, f"the invitation {digest[:8]}")):
            await registry.edit(plan)
        return j.HostCertificate(id=host, chain=chain)

    async def certify(self, request: j.CertificateRequest) -> j.HostCertificate:
        """For a daemon that may do anything already, since it has the token or is a manager."""
        return j.HostCertificate(chain=(await self._authority()).chain_for(request.public_key, is_trusted=True))

    async def renew(self, host: str, request: j.CertificateRequest) -> j.HostCertificate:
        authority = await self._authority()
        chain = authority.chain_for(request.public_key, is_trusted=False)

        if self._roster.hosts.get(authority.fingerprint(request.public_key)) != host:
            raise PoolError(Code.FORBIDDEN, f"This is not the key with which {host} has joined.")
        return j.HostCertificate(id=host, chain=chain)

    async def keep_forgotten(self, forget: Callable[[ByWorker], Awaitable[Done]], known: j.Forgotten) -> Done:
        if not all(is_genuine(seal, host_seal(self._registry, at)) for at, seal in known.seals.items()):
            raise PoolError(Code.FORBIDDEN, "This pool has never forgotten that host.")
        with self._registry.audit.caused_by(Cause(via="a host that knew of the revocation")):
            for host in filter(None, map(self._roster.hosts.get, known.seals)):
                await forget(ByWorker(host))
        return Done()

    def _check_open(self, digest: str) -> None:
        if digest not in (table := self._registry.invites) or table[digest].expires_at < time.time():
            problem = "has expired" if digest in table else "has been used, has expired, or is not this pool's"
            raise PoolError(Code.FORBIDDEN, f"This token {problem}. Make another with `poold invite`.")

    def _free_id(self, request: j.JoinRequest) -> str:
        registry = self._registry
        taken = {self._config().node.id, *registry.hosts, *registry.workers, *registry.submissions}
        if request.id not in taken:
            return request.id
        if request.may_rename:
            return next(name for number in count(2) if (name := f"{request.id}-{number}") not in taken)
        fix = f"Set another id under [node] or, if that host is gone, run `poold workers forget {request.id}`"
        raise PoolError(Code.WORKER_EXISTS, f"The pool already has a host with the id {request.id!r}. {fix}.")

    async def _authority(self) -> "Authority":
        """It is made at its first use, and kept in the store, where every manager and every backup has it."""
        kind, table = await asyncio.to_thread(_load_authority), self._registry.secrets

        def plan() -> Iterable[Change]:
            if AUTHORITY not in table:
                made = kind.new()
                yield table.change(AUTHORITY_KEY, PoolSecret(made.key))
                yield table.change(AUTHORITY, PoolSecret(made.certificate))

        await self._registry.edit(plan)
        return kind(table[AUTHORITY_KEY].value, table[AUTHORITY].value)


def _load_authority() -> "type[Authority]":
    # A pool that invites nobody saves the memory of the library.
    from poold.auth.certificates import Authority

    return Authority


async def _call_back(request: j.JoinRequest) -> None:
    expected = request.public_key.encode()

    async def answer() -> bytes:
        reader, writer = await asyncio.open_connection(request.host, request.port)
        with closing(writer):
            return await reader.readexactly(len(expected))

    cause = "something else answers there"
    try:
        if await within(answer(), _CALL_BACK_S) == expected:
            return
    except (EOFError, UnicodeError):
        pass
    except OSError as error:
        cause = error.strerror or "no answer in time"
    fix = "Open that port, or set advertise_host under [node] to an address that the manager can reach"
    where = f"{request.host} port {request.port}"
    raise invalid(f"The manager cannot call this host back at {where}: {cause}. {fix}. The token is still good.")
