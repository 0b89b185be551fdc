"""The routes that generate nothing: health, metrics, the tokenizer, sleep, and the fake's own."""

import asyncio
import json
import os
import time

from aiohttp import web

from .. import text
from ..errors import ApiError
from ..state import TAGS
from .call import ENGINE, VERSION, ApiCall, reply

ARGV = web.AppKey("argv", list[str])
COUNTS = ("running", "peak_running", "held", "requests", "finished", "aborted", "probes", "sleeps", "pauses", "wakes")


async def health(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    await asyncio.sleep(engine.options.fake_health_s)
    return web.Response(status=503 if engine.dead.done() else 200)


async def version(_: web.Request) -> web.Response:
    return reply({"version": VERSION})


async def models(request: web.Request) -> web.Response:
    options = request.app[ENGINE].options
    names = options.served_model_name
    cards: list[tuple[str, str, str | None]] = [(name, options.model, None) for name in names]
    cards += [(name, path, names[0]) for name, path in options.lora_modules]
    common = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "permission": []}
    data = [
        {
            "id": name,
            **common,
            "root": root,
            "parent": base,
            "max_model_len": None if base else options.max_model_len,
        }
        for name, root, base in cards
    ]
    return reply({"object": "list", "data": data})


async def metrics(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    counts = engine.counts
    values = {
        "num_requests_running": counts["running"] - counts["waiting"],
        "num_requests_waiting": counts["waiting"],
        "kv_cache_usage_perc": min(len(engine.in_flight) / 256, 1),
        "prefix_cache_queries_total": engine.prefix_cache.queries,
        "prefix_cache_hits_total": engine.prefix_cache.hits,
        "prompt_tokens_total": counts["prompt_tokens"],
        "generation_tokens_total": counts["generation_tokens"],
        "num_preemptions_total": counts["requests"] if engine.options.fake_small_cache else 0,
    }
    model = json.dumps(engine.options.served_model_name[0], ensure_ascii=False)
    lines = [
        f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f'vllm:{name}{{engine="0",model_name={model}}} {float(value)}\n'
        for name, value in values.items()
    ]
    return web.Response(text="".join(lines))


async def tokenize(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    prompt = call.chat_prompt(call.body["messages"])[0] if "messages" in call.body else call.texts("prompt")[0]
    tokens = text.tokenize(prompt)
    return reply(
        {
            "count": len(tokens),
            "max_model_len": call.options.max_model_len,
            "tokens": call.engine.vocabulary.ids(tokens),
            "token_strs": tokens if call.get("return_token_strs", bool, False) else None,
        }
    )


async def detokenize(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    return reply({"prompt": call.texts("tokens")[0]})


async def sleep(request: web.Request) -> web.Response:
    level = request.query.get("level", "1")
    if level not in ("1", "2"):
        raise ApiError(400, f"Invalid sleep level: {level}", "level")
    await request.app[ENGINE].sleep(int(level), keep=request.query.get("mode") == "keep")
    return reply({"status": "sleeping", "level": int(level)})


async def wake_up(request: web.Request) -> web.Response:
    tags = request.query.getall("tags", None)
    awake = await request.app[ENGINE].wake(frozenset(tags or TAGS))
    return reply({"status": "awake" if awake else "sleeping", "tags": tags})


async def is_sleeping(request: web.Request) -> web.Response:
    return reply({"is_sleeping": await request.app[ENGINE].is_sleeping()})


async def collective_rpc(request: web.Request) -> web.Response:
    try:
        method = (await request.json())["method"]
    except (ValueError, KeyError, TypeError) as error:
        raise ApiError(400, "Missing 'method' in request body") from error
    if method != "reload_weights":
        raise ApiError(500, f"Call to collective_rpc method failed: Method {method!r} is not implemented.")
    await request.app[ENGINE].reload_weights()
    return reply({"results": [None]})


async def reset_prefix_cache(request: web.Request) -> web.Response:
    request.app[ENGINE].prefix_cache.clear()
    return reply({"success": not request.app[ENGINE].in_flight})


async def load_adapter(request: web.Request) -> web.Response:
    engine, body = request.app[ENGINE], await request.json()
    name, path = body["lora_name"], body["lora_path"]
    if engine.level:
        engine.gpus.violation("an adapter was loaded during a sleep")
    if name in dict(engine.options.lora_modules) and not body.get("load_inplace"):
        raise ApiError(400, f"The lora adapter '{name}' has already been loaded.")
    if engine.options.fake_crash_on and engine.options.fake_crash_on in path:
        raise ApiError(500, f"Loading lora {name} failed: expected target modules are missing")
    engine.options.lora_modules = list((dict(engine.options.lora_modules) | {name: path}).items())
    return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")


async def unload_adapter(request: web.Request) -> web.Response:
    options, name = request.app[ENGINE].options, (await request.json())["lora_name"]
    if name not in dict(options.lora_modules):
        raise ApiError(404, f"The lora adapter '{name}' cannot be found.")
    options.lora_modules = [each for each in options.lora_modules if each[0] != name]
    return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")


async def state(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    engine.count_time()
    return reply(
        {
            **engine.seconds,
            "core_pid": engine.core.pid,
            "argv": request.app[ARGV],
            "env": {name: value if _is_shown(name) else "(hidden)" for name, value in os.environ.items()},
            "level": engine.level,
            **{name: engine.counts[name] for name in COUNTS},
            "violations": engine.gpus.violations,
            "last": engine.last,
        }
    )


def _is_shown(variable: str) -> bool:
    """This route has no key, and the environment that an engine inherits may hold its owner's secrets."""
    is_secret = any(word in variable for word in ("KEY", "TOKEN", "SECRET", "PASSWORD"))
    return variable.startswith(("CUDA_", "VLLM_", "OMP_", "NCCL_", "HF_HUB_", "POOLD_", "FAKE_")) and not is_secret


async def release(request: web.Request) -> web.Response:
    request.app[ENGINE].release()
    return reply({})
