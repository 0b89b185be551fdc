"""Gives each team a prefix cache of its own, since the time to a first token would show what others have asked."""

import hmac
from collections.abc import Awaitable
from functools import lru_cache

from msgspec.structs import replace

from poold.domain.access import is_reserved
from poold.domain.inference import Answer
from poold.engines.registry import rules_named
from poold.router.admission.body import Body, Edits, JsonBody
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage
from poold.wire.routes import Policy


class Salt(Stage):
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
            edits = request.edits or Edits(body.model)
            request = replace(request, edits=replace(edits, replaced=edits.replaced | {"cache_salt": salt}))
        elif (data := body.data.rstrip()).endswith(b"}") and b":" in data:
            # poold does not look into this body. Of two members with one name, an engine reads the last.
            request = replace(request, body=Body(b'%b,"cache_salt":"%b"}' % (data[:-1], salt.encode()), body.model))
        return self._below(request, sink)


def salt_for(policy: Policy, request: Request) -> str:
    """Empty for the cache that callers without a made key share. A client's own salt only divides its cache further."""
    key, own = request.key, request.body.fields.cache_salt
    if request.route.shared_cache or (is_reserved(key.name) and not key.person):
        return ""
    salt = _derived(policy.salt_secret, f"team {key.team}" if key.team else f"key {key.person or key.id}")
    return _derived(salt, str(own)[:256]) if own else salt


@lru_cache(maxsize=16_384)
def _derived(secret: str, text: str) -> str:
    return hmac.digest(secret.encode(), text.encode(errors="surrogatepass"), "sha256")[:16].hex()
