"""The HTTP server, and which routes it has."""

import asyncio
import os
import socket
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from .core import Core
from .errors import ApiError
from .gpus import Gpus
from .nodes import Followers
from .options import Options
from .routes import audio, completions, control, messages, pooling, realtime, responses
from .routes.call import ENGINE, reply
from .state import EngineState


def serve(
    options: Options, argv: Sequence[str], listener: socket.socket, core: Core, gpus: Gpus, followers: Followers
) -> None:
    async def run() -> None:
        is_guarded = options.middleware and not options.fake_open
        app = web.Application(middlewares=[_require_key, _errors] if is_guarded else [_errors], client_max_size=2**31)
        app[ENGINE] = EngineState(options, core, gpus, followers)
        app[control.ARGV] = list(argv)
        app.add_routes(_routes(options.fake_task))
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=float(os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5")),
            shutdown_timeout=0.01,
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=2048).start()
        print("INFO Application startup complete.", flush=True)
        await app[ENGINE].run()
        await runner.cleanup()

    asyncio.run(run())


def _routes(task: str | None) -> list[web.RouteDef]:
    posts: dict[str, Handler] = {
        "/tokenize": control.tokenize,
        "/detokenize": control.detokenize,
        "/fake/release": control.release,
    }
    gets: dict[str, Handler] = {
        "/health": control.health,
        "/version": control.version,
        "/v1/models": control.models,
        "/metrics": control.metrics,
        "/fake/state": control.state,
    }
    if task in (None, "generate"):
        posts["/v1/chat/completions"] = completions.chat
        posts["/v1/completions"] = completions.complete
        posts["/v1/responses"] = responses.respond
        posts["/v1/messages"] = messages.create
        posts["/v1/messages/count_tokens"] = messages.count_tokens
    if task in (None, "embed"):
        posts["/v1/embeddings"] = pooling.embeddings
        posts["/v2/embed"] = pooling.cohere_embed
        posts["/pooling"] = pooling.pooling
        posts |= dict.fromkeys(["/score", "/v1/score"], pooling.score)
        posts |= dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], pooling.rerank)
    if task in (None, "transcribe", "realtime"):
        posts |= dict.fromkeys(["/v1/audio/transcriptions", "/v1/audio/translations"], audio.transcribe)
    if task in (None, "realtime"):
        gets["/v1/realtime"] = realtime.connect
    if task is None:
        posts["/classify"] = pooling.classify
    if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
        posts["/sleep"] = control.sleep
        posts["/wake_up"] = control.wake_up
        posts["/collective_rpc"] = control.collective_rpc
        posts["/reset_prefix_cache"] = control.reset_prefix_cache
        gets["/is_sleeping"] = control.is_sleeping
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1":
        posts["/v1/load_lora_adapter"] = control.load_adapter
        posts["/v1/unload_lora_adapter"] = control.unload_adapter
    return [web.get(*route) for route in gets.items()] + [web.post(*route) for route in posts.items()]


@web.middleware
async def _require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    """What poold's middleware does in vLLM."""
    has_key = request.headers.get("Authorization") == f"Bearer {os.environ['POOLD_ENGINE_KEY']}"
    if has_key or request.path.startswith("/fake/"):
        return await handler(request)
    return reply({"error": "Unauthorized"}, 403 if "Upgrade" in request.headers else 401)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        return reply({"detail": error.reason}, 403 if "Upgrade" in request.headers else error.status)
    except ApiError as error:
        if request.path.startswith("/v1/messages"):
            return reply({"type": "error", "error": {"type": error.kind, "message": str(error)}}, error.status)
        return reply(error.body(), error.status)
