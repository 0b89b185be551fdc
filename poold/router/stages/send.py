"""The end of the pipeline, where the instance is known: the salt for its cache, and one call to its worker."""

import hmac
from collections.abc import Awaitable
from functools import lru_cache

from msgspec.structs import replace

from poold.domain.access import is_reserved
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, NotDelivered
from poold.domain.quotas import person_of
from poold.engines.registry import rules_named
from poold.router.admission.body import Body, Edits, JsonBody
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Context, Stage
from poold.util.fairness import keep_in_step
from poold.wire.routes import Policy

# A daemon that runs out of room drops these first.
_LOWEST_PRIORITY = -(1 << 62)


class Salt(Stage):
    """Gives each team a prefix cache of its own, since the time to a first token would show what others have asked."""

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        salt, body = salt_for(self._context.table.policy, request), request.body
        assert request.target
        if (
            not salt
            or request.endpoint.multipart
            or rules_named(request.target.engine or request.route.engine).is_foreign
        ):
            return self._below(request, sink)
        if isinstance(body, JsonBody):
            salted, edits = {"cache_salt": salt}, request.edits
            edits = replace(edits, replaced=edits.replaced | salted) if edits else Edits(body.model, replaced=salted)
            request = replace(request, edits=edits)
        elif (data := body.data.rstrip()).endswith(b"}") and b":" in data:
            # poold does not look into this body. Of two members with one name, an engine reads the last.
            request = replace(request, body=Body(b'%b,"cache_salt":"%b"}' % (data[:-1], salt.encode()), body.model))
        return self._below(request, sink)


def salt_for(policy: Policy, request: Request) -> str:
    """Empty for the cache that callers without a made key share. A client's own salt only divides its cache further."""
    key, own = request.key, request.body.fields.cache_salt
    salt = "" if request.route.shared_cache else _salt_of(policy.salt_secret, key.name, key.id, key.team)
    return _derived(salt, str(own)[:256]) if salt and own else salt


@lru_cache(maxsize=16_384)
def _salt_of(secret: str, name: str, key_id: str, team: str | None) -> str:
    if is_reserved(name) and not person_of(key_id):
        return ""
    return _derived(secret, f"team {team}" if team else f"key {person_of(key_id) or key_id}")


def _derived(secret: str, text: str) -> str:
    return hmac.digest(secret.encode(), text.encode(errors="surrogatepass"), "sha256")[:16].hex()


class Send:
    def __init__(self, context: Context) -> None:
        self._backends = context.backends

    async def handle(self, request: Request, sink: StageSink) -> Answer:
        target, key, background = request.target, request.key, request.background
        assert target
        call = Call(
            request.endpoint,
            await request.body.edited(request.edits) if request.edits else request.body.data,
            request.headers,
            key.name,
            _LOWEST_PRIORITY if background else key.priority,
            request.patience_s,
            request.ticket,
            sink.progress.is_metered,
            request.line,
            not request.route.marks_stream_ends,
            background.quiet_s if background else None,
        )
        if sink.progress.has_company:
            await keep_in_step()
        try:
            return await self._backends.of(target.worker_id).infer(target.id, call, sink)
        except PoolError as error:
            if error.code is Code.INVALID_API_KEY:
                raise NotDelivered(f"The worker {target.worker_id} refuses this daemon's cluster token.") from None
            raise
