"""Holds the calls of a joined host to `HOST_RIGHTS`: it speaks for itself, or for a caller whose credential it has."""

from collections.abc import Awaitable, Callable
from typing import Any

from attrs import evolve

from poold.auth.keyring import Keyring
from poold.config.schema import Config
from poold.domain.access import ADMIN, UsageBatch
from poold.domain.checks import FieldError
from poold.domain.errors import Code, PoolError
from poold.domain.models.wildcards import ANY
from poold.manager.hosts.invites import Invites
from poold.manager.state.definitions import holder_of
from poold.manager.state.registry import Registry
from poold.manager.state.seals import is_genuine, key_seal
from poold.models.host import HostReport
from poold.models.spec import ModelSpec
from poold.net.identity import forgotten
from poold.wire import operations as ops
from poold.wire.access.roles import CREDENTIAL, POOLD, Permission, Principal, acting_as
from poold.wire.access.shares import ShareQuery
from poold.wire.access.usage import UsagePageQuery
from poold.wire.batches import Caller
from poold.wire.daemons import Submission, SubmissionReply
from poold.wire.fleet import DownloadClaim
from poold.wire.joining.messages import CertificateRequest
from poold.wire.joining.rights import HOST_RIGHTS, HostRight, beyond_its_rights
from poold.wire.operations import Operation
from poold.wire.routes import Policy, Revocations

Serve = Callable[[Operation[Any, Any], Any], Awaitable[Any]]


class Confinement:
    def __init__(self, registry: Registry, config: Config, invites: Invites, serve: Serve) -> None:
        self.policy = Policy()
        self.keyring = Keyring(config, self)
        self._registry = registry
        self._invites = invites
        self._serve = serve

    def check_known(self) -> None:
        """Unlike a router, a leader always knows the policy."""

    async def call(self, host: str, operation: Operation[Any, Any], request: Any) -> Any:
        if host not in self._registry.hosts:
            raise forgotten()
        right = HOST_RIGHTS[operation]
        with acting_as(self._caller(host, operation, request) if right is HostRight.FOR_A_CALLER else POOLD):
            if right is HostRight.AS_ITSELF:
                return await self._as_itself(host, operation, request)
            return await self._serve(operation, request)

    def _caller(self, host: str, operation: Operation[Any, Any], request: Any) -> Principal:
        if (key := self.keyring.key_of(CREDENTIAL.get())) is None:
            message = f"{host} has joined by invitation, so this needs a key or a session that the manager knows."
            raise PoolError(Code.FORBIDDEN, message, param="role")
        caller = self.keyring.principal_of(key, f"the router of {host}")
        if isinstance(request, UsagePageQuery) and request.key_id == (key.person if key.is_session else key.id):
            return POOLD
        if operation not in ops.BATCH:
            return caller
        owner, own = request.caller, Caller.of(key)
        if owner and owner.key == ADMIN:
            caller.require(Permission.READ if operation is ops.LIST_BATCHES else Permission.ADMINISTER)
        elif owner and (owner.key, owner.since) != (own.key, own.since):
            raise beyond_its_rights(host, "use the files and batches of another key than its caller's")
        return POOLD

    async def _as_itself(self, host: str, operation: Operation[Any, Any], request: object) -> Any:
        match request:
            case CertificateRequest():
                return await self._invites.renew(host, request)
            case Submission() if request.node_id == host:
                return await self._submit(host, request)
            case HostReport() if request.worker_id == host and not request.worker_url.startswith("https://"):
                # A daemon that has no certificate yet would send the cluster token there.
                raise beyond_its_rights(host, "be called without TLS")
            case HostReport() | DownloadClaim() if request.worker_id == host:
                pass
            case ShareQuery() if request.router.startswith(f"{host} "):
                pass
            case Revocations():
                for digest, old in request.retired.items():
                    if not is_genuine(old.seal, key_seal(self._registry, digest, old.created_at)):
                        raise beyond_its_rights(host, "revoke keys")
            case UsageBatch():
                if any(
                    min(row.requests, row.prompt_tokens, row.completion_tokens, row.cost) < 0 for row in request.rows
                ):
                    raise beyond_its_rights(host, "take usage back")
                request = evolve(request, router=host)
            case _:
                raise beyond_its_rights(host, "use another id. Put that one back under [node]")
        return await self._serve(operation, request)

    async def _submit(self, host: str, submission: Submission) -> SubmissionReply:
        models, refused = [], []
        for spec in submission.models:
            try:
                models.append(self._pinned(host, spec))
            except (PoolError, FieldError) as error:
                refused.append(f"{spec.alias!r} from {submission.origin} is refused. {error}")
        if submission.splits or submission.teams or submission.keys or submission.key_ids:
            refused.append(
                beyond_its_rights(host, f"define splits, teams or keys, as {submission.origin} does").message
            )
        allowed = evolve(submission, models=tuple(models), splits=(), teams=(), keys=(), key_ids=())
        reply: SubmissionReply = await self._serve(ops.SUBMIT, allowed)
        return evolve(reply, refused=(*refused, *reply.refused))

    def _pinned(self, host: str, spec: ModelSpec) -> ModelSpec:
        """A spec can run any program, so that of a joined host must never reach another."""
        if spec.worker_id not in (None, host) or spec.hosts > 1:
            raise beyond_its_rights(host, "run models on other hosts")
        if any(ANY in name for name in spec.names):
            raise beyond_its_rights(host, "claim names with a wildcard")
        # A refused definition would stay submitted, and take the name as soon as its owner edits the model.
        held = self._registry.models.get(spec.alias)
        if held.sources != (host,) if held else holder_of(self._registry, spec.alias):
            raise beyond_its_rights(host, "define a name that another file or the API has")
        return evolve(spec, worker_id=host)
