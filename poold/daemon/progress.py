"""Logs the progress of the config's models at start-up, and then a command with which to try one."""

import asyncio
import json
import logging
import shlex
import time
from contextlib import suppress

from poold.config.schema import Config
from poold.domain.errors import PoolError
from poold.wire import operations as ops
from poold.wire.messages import ByAlias, ModelStatus, ModelView
from poold.wire.operations import Peer

log = logging.getLogger(__name__)

_REPEAT_S = 15
_EXAMPLES: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello!"}]},
    "/v1/completions": {"prompt": "Once upon a time"},
    "/v1/embeddings": {"input": "Hello!"},
}


async def report_progress(config: Config, manager: Peer, router_url: str, submitted: asyncio.Event) -> None:
    await submitted.wait()
    began, hinted = time.monotonic(), False
    last_said = {alias: ("", 0.0) for alias, spec in config.models.items() if spec.min_replicas}
    while last_said:
        await asyncio.sleep(min(0.2 + (time.monotonic() - began) / 20, 5))
        for alias, (said, said_at) in list(last_said.items()):
            with suppress(PoolError):
                model, now = await manager.call(ops.GET_MODEL, ByAlias(alias)), time.monotonic()
                doing = next((each.detail for each in model.instances if each.detail), None)
                if model.status is not ModelStatus.STARTING:
                    if not hinted and (line := _curl_line(model, router_url, keyed=bool(config.router.api_keys))):
                        hinted = True
                        log.info("%s is ready. Try it: %s", alias, line)
                    if model.status is not ModelStatus.PENDING:
                        del last_said[alias]
                elif doing and (doing != said or now - said_at > _REPEAT_S):
                    last_said[alias] = doing, now
                    log.info("%s: %s (%.0f s)", alias, doing, now - began)


def _curl_line(model: ModelView, router_url: str, *, keyed: bool) -> str | None:
    path = next((each.warm_up_path for each in model.instances if each.warm_up_path in _EXAMPLES), None)
    if path is None or model.status is not ModelStatus.RUNNING:
        return None
    body = json.dumps({"model": model.alias} | _EXAMPLES[path], ensure_ascii=False)
    key = ' -H "Authorization: Bearer $KEY"' if keyed else ""
    return f"curl {router_url}{path}{key} -d {shlex.quote(body)}"
