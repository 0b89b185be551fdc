"""The inference routes: from a client's request to a dispatch, and the accounts afterwards."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web
from attrs import evolve

from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec, without_keys
from poold.domain.budget import Budget
from poold.domain.checks import MAX_NAME_LENGTH, shown
from poold.domain.endpoints import Endpoint
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.domain.routes import Route
from poold.net.api import CLIENT_LEFT, Record, as_pool_error
from poold.net.reply import Traffic, header_lines
from poold.net.requests import engine_headers, read_body, request_id
from poold.router.cors import cors_headers
from poold.router.dispatch import Dispatcher, no_such_model
from poold.router.exchange import Exchange
from poold.router.keys import Keyring, Limits
from poold.router.peek import FormBody, JsonBody
from poold.router.table import RouteTable
from poold.router.transcript import Transcript
from poold.router.usage import UsageMeter, usage_in


class Inference:
    def __init__(
        self,
        config: Callable[[], RouterConfig],
        table: RouteTable,
        keyring: Keyring,
        dispatcher: Dispatcher,
        meter: UsageMeter,
        traffic: Traffic,
        record: Record,
    ) -> None:
        self._config = config
        self._table = table
        self._keyring = keyring
        self._dispatcher = dispatcher
        self._meter = meter
        self._traffic = traffic
        self._record = record
        self._limits = Limits()
        self._transcripts = Budget(config().resume_memory_mb)
        self._policy = table.policy
        table.listeners.append(lambda _: self._drop_revoked())

    def names_for(self, key: KeySpec) -> dict[str, Route | None]:
        """What the key may ask for. A split has no route of its own."""
        table = self._table
        names = (*table.routes, *table.adapters, *table.policy.splits)
        return {name: table.route_for(name) for name in sorted(names) if key.allows(name)}

    async def handle(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(request, endpoint, self._traffic, request_id(request))
        exchange.own_headers = b"X-Request-Id: %b\r\n" % exchange.id.encode()
        if origins := self._config().cors_origins:
            exchange.own_headers += header_lines(cors_headers(request, origins))
        status, code = CLIENT_LEFT, None
        with exchange:
            try:
                answer = await self._answer(exchange, request)
            except Exception as failure:
                error = as_pool_error(failure, exchange.id)
                status, code = error.status, error.code.value
                exchange.headers = exchange.own_headers
                ending = exchange.fail(error)
            else:
                status = answer.status
                ending = exchange.send(answer)
            finally:
                self._account(exchange, request, status, code)
            return await ending

    async def _answer(self, exchange: Exchange, request: web.Request) -> Answer:
        config, endpoint = self._config(), exchange.endpoint
        exchange.key = key = self._keyring.identify(request)
        data = await read_body(request, config.max_body_mb, config.client_stall_timeout_s)
        content_type = request.headers.get("Content-Type", "")
        exchange.body = body = FormBody(data, content_type) if endpoint.multipart else JsonBody(data, endpoint)
        exchange.asked, user = body.model, body.fields.user
        exchange.session = request.headers.get("X-Session-Id") or (user if isinstance(user, str) and user else None)
        name, route = self._resolve(body.model, key, exchange.session)
        if key.rpm or key.tpm:
            headers, refusal = self._limits.admit(key, exchange.guessed_prompt_tokens, time.monotonic())
            exchange.own_headers += headers
            if refusal:
                raise refusal
        exchange.model = name
        if exchange.streams_text:
            exchange.transcript = Transcript(self._transcripts)
        timeout_s = config.request_timeout_s if route.request_timeout_s is None else route.request_timeout_s
        timer = asyncio.get_running_loop().call_later(timeout_s, _time_out, exchange, timeout_s) if timeout_s else None
        try:
            answer = await self._dispatcher.serve(exchange, name, route, engine_headers(request, endpoint, exchange.id))
        finally:
            if timer:
                timer.cancel()
            if exchange.transcript:
                exchange.transcript.close()
        if answer.body is not None:
            exchange.first_byte_at, exchange.usage = answer.first_byte_at, usage_in(answer.body)
        return answer

    def _resolve(self, name: str, key: KeySpec, session: str | None) -> tuple[str, Route]:
        table = self._table
        if not key.allows(name):
            message = f"The key {key.name!r} may not use {shown(name)}. GET /v1/models lists what it may."
            raise PoolError(Code.FORBIDDEN, message, param="model")
        if route := table.route_for(name):
            return name, route
        if not table.known:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "This router has not reached a manager yet. Try again.")
        split = table.policy.splits.get(name)
        if split is None:
            raise no_such_model(name, self.names_for(key))
        routes = {
            target: found for target, weight in split.targets.items() if weight and (found := table.route_for(target))
        }
        if not routes:
            raise PoolError(Code.MODEL_NOT_FOUND, f"None of the models of the split {name!r} exists.", param="model")
        if len(routes) < len(split.targets):
            split = evolve(split, targets={target: split.targets[target] for target in routes})
        target = split.choose(session)
        return target, routes[target]

    def _account(self, exchange: Exchange, request: web.Request, status: int, code: str | None) -> None:
        now, key, model, target = time.monotonic(), exchange.key, exchange.model, exchange.target
        cut_short = status == CLIENT_LEFT or exchange.ended_by is not None or (code is not None and exchange.writes > 0)
        prompt_tokens, completion_tokens = exchange.tokens(cut_short=cut_short)
        if key and model:
            self._meter.count(key.name, model, prompt_tokens, completion_tokens)
            if key.tpm:
                self._limits.correct(key, prompt_tokens + completion_tokens - exchange.guessed_prompt_tokens, now)
        first_byte_at = exchange.first_byte_at
        entry: dict[str, Any] = {
            "role": "router",
            "path": exchange.endpoint.path,
            "request_id": exchange.id,
            "client": request.remote,
            "key": key and key.name,
            "asked": exchange.asked and without_keys(exchange.asked[:MAX_NAME_LENGTH]),
            "model": model,
            "worker": target and target.worker_id,
            "instance": target and target.id,
            "status": status,
            "error": code,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "queue_s": _rounded(exchange.queue_s),
            "wake_s": _rounded(exchange.wake_s),
            "ttft_s": first_byte_at and _rounded(first_byte_at - exchange.began),
            "duration_s": _rounded(now - exchange.began),
        }
        self._record(entry)

    def _drop_revoked(self) -> None:
        if self._table.policy is not self._policy:
            self._policy = self._table.policy
            self._limits.keep_only({key.name for key in self._policy.keys.values()})


def _time_out(exchange: Exchange, timeout_s: float) -> None:
    message = f"The request was not finished within request_timeout_s ({timeout_s:g} s). Ask for less, or raise it."
    exchange.end(PoolError(Code.REQUEST_TIMEOUT, message))


def _rounded(seconds: float) -> float:
    return int(seconds * 10_000) / 10_000
