"""What every admin operation passes: the check of its caller, the audit, and the hiding of secrets."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from attrs import evolve

from poold.auth.censor import Censor
from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.quotas import today
from poold.manager.state.audit import Cause
from poold.manager.state.registry import Registry
from poold.wire import operations as ops
from poold.wire.access.roles import CALLER, Permission
from poold.wire.fleet import SpecVersion
from poold.wire.operations import Operation, ReplyT, RequestT

# These replies can be long, and never quote a model.
_ABOUT_KEYS = (Permission.READ_KEYS, Permission.MANAGE_KEYS)
# These change no stored row, from which the audit would learn of them.
_UNSTORED = {
    ops.SLEEP_MODEL: ("model", "alias"),
    ops.WAKE_MODEL: ("model", "alias"),
    ops.CLEAR_WORKER: ("worker", "worker_id"),
    ops.PULL_WEIGHTS: ("weights", "source"),
    ops.CANCEL_PULL: ("weights", "source"),
    ops.REMOVE_WEIGHTS: ("weights", "source"),
    ops.PRUNE_WEIGHTS: ("weights", "worker_id"),
}

# So that nobody can push the other entries out of the audit, or fill the table of keys. A revocation is never refused.
_RATIONED = (ops.CREATE_OWN_KEY, ops.CREATE_KEY, ops.CHANGE_KEY)
_MOST_A_DAY = 200


class Oversight:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._censor = Censor(self._history_of)
        self._changes: tuple[str, Counter[str]] = "", Counter()

    async def run(
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        serve: Callable[[Operation[RequestT, ReplyT], RequestT], Awaitable[ReplyT]],
    ) -> ReplyT:
        caller, model = CALLER.get(), getattr(request, "alias", None) or getattr(request, "model_id", None)
        caller.require(needs := operation.needs)
        if operation in _RATIONED and not caller.is_admin:
            self._ration(caller.id)
        verb = operation.path.rpartition("/")[2] if operation.method == "POST" else None
        with self._registry.audit.caused_by(Cause(caller.name, str(caller), verb)):
            try:
                reply = await serve(operation, request)
            except PoolError as error:
                if not caller.is_admin:
                    raise PoolError(error.code, self._censor.text(error.message, model), param=error.param) from None
                raise
            if operation in _UNSTORED:
                (kind, subject), fields = _UNSTORED[operation], codec.write_briefly(request)
                await self._registry.note(f"{kind}.{verb}", fields.pop(subject, "all"), fields or None)
        return reply if caller.is_admin or needs in _ABOUT_KEYS else await self._censor.reply(reply, model)

    def _ration(self, caller_id: str) -> None:
        if self._changes[0] != today():
            self._changes = today(), Counter()
        self._changes[1][caller_id] += 1
        if self._changes[1][caller_id] > _MOST_A_DAY:
            message = f"You have made or changed keys {_MOST_A_DAY} times today. Ask an admin, or wait for tomorrow."
            raise PoolError(Code.RATE_LIMIT_EXCEEDED, message, retry_after_s=3600)

    def _history_of(self, alias: str) -> Sequence[SpecVersion]:
        if (record := self._registry.models.get(alias)) is None:
            return ()
        # What was said before then may quote a canary whose arguments can no longer be hidden.
        oldest, *others = record.known_versions
        return evolve(oldest, changed_at=max(oldest.changed_at, record.canary_replaced_at or 0)), *others
