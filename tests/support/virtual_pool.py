"""Real pipelines, workers and relays on a virtual clock. Only the sockets and the engines are in memory."""

import asyncio
import json
from collections import Counter

from attrs import evolve

from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.admission import Admission
from poold.domain.endpoints import CHAT, TOKENIZE
from poold.domain.inference import NotDelivered, UpstreamFailed
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import Done, TokenEstimate
from poold.domain.wire.routes import Readiness, Route, RouteUpdate, Target
from poold.net.client.relay import relay
from poold.router.admission.body import JsonBody
from poold.router.budgets import Budgets
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.backends import Backends
from poold.router.dispatch.dispatcher import Dispatcher
from poold.router.dispatch.pipeline import Pipeline
from poold.router.dispatch.request import InferenceRequest, ReplyWriter
from poold.router.table import RouteTable
from poold.util.tasks import Tasks
from tests.support.virtual import START_S, VirtualHost

TOKEN_S = 0.5
ANYONE = KeySpec(name="anyone")


def words(count, first=0):
    return "".join(f" w{number}" for number in range(first, count + first))


class Server:
    """The `Upstream` of one virtual engine. A token is a word, and the prompt "poison" crashes the engine."""

    name, host_header, is_peer = "the engine", b"engine", True

    def __init__(self, engine):
        self.faults = []
        """For each coming request: the tokens after which it fails, and how."""
        self.bodies = []
        self._engine = engine

    async def relay(self, call, sink):
        if self._engine.exited:
            raise NotDelivered("dead")
        return await relay(self, call, sink)

    async def send(self, exchange):
        exchange.write_to(wire := _Wire())
        head, _, body = wire.data.partition(b"\r\n\r\n")
        asked = json.loads(body)
        prompt = sum(len(message["content"].split()) for message in asked["messages"])
        if TOKENIZE.path.encode() in head:
            return _reply(exchange, 200, {"count": prompt})
        self.bodies.append(asked)
        self._engine.requests.add(exchange)
        try:
            return await self._generate(exchange, asked, prompt)
        finally:
            self._engine.requests.discard(exchange)

    async def _generate(self, exchange, asked, prompt):
        fails_at, fault = self.faults.pop(0) if self.faults else (None, None)
        last, count, streams = asked["messages"][-1], asked["max_tokens"], asked.get("stream")
        first = len(last["content"].split()) if last["role"] == "assistant" else 0
        usage = {"prompt_tokens": prompt, "completion_tokens": count}
        if fault in (400, 500):
            return _reply(exchange, fault, {"error": {"message": "No."}})
        if streams:
            exchange.on_head(200, {b"content-type": b"text/event-stream"}, self)
        for number in range(count):
            await asyncio.sleep(TOKEN_S)
            if asked["messages"][0]["content"] == "poison":
                self._engine.crash()
            if number == fails_at or exchange not in self._engine.requests:
                raise UpstreamFailed("The connection broke.")
            if streams:
                finish = "length" if number == count - 1 else None
                _send(exchange, choices=[{"delta": {"content": words(1, first + number)}, "finish_reason": finish}])
        if not streams:
            return _reply(exchange, 200, {"choices": [{"message": {"content": words(count)}}], "usage": usage})
        if asked.get("stream_options", {}).get("include_usage"):
            _send(exchange, choices=[], usage=usage)
        return exchange.on_data(b"data: [DONE]\n\n")


class _Wire:
    def write(self, data):
        self.data = data

    def get_write_buffer_size(self):
        return 0


def _reply(exchange, status, value):
    exchange.on_head(status, {}, None)
    exchange.on_data(json.dumps(value).encode())


def _send(exchange, **chunk):
    exchange.on_data(b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode())


class Client(ReplyWriter):
    """One request, as its caller sees it."""

    def __init__(self, name, tokens):
        self.name, self.tokens, self.received, self.has_ended = name, tokens, b"", False

    def write(self, events):
        assert not self.has_ended
        self.received += events

    @property
    def outcome(self):
        return self.task.result()

    @property
    def text(self):
        if self.received:
            chunks = [json.loads(each[6:]) for each in self.received.split(b"\n\n") if each.startswith(b"data: {")]
            return "".join(choice["delta"].get("content", "") for each in chunks for choice in each["choices"])
        return json.loads(self.outcome.answer.body)["choices"][0]["message"]["content"]


class VirtualRouter:
    def __init__(self, pool, config):
        self.audited, self.counted = [], Counter()
        self.admission = Admission(100, 1000)
        self.tasks, self.table = Tasks(), RouteTable(None, None, None)
        self.budgets = Budgets(lambda: self.table.policy)
        local, services = {"host": pool.host.supervisor}, {"host": pool.service}
        backends = Backends(self.table, None, local, lambda: 1, self.tasks, services)
        self.dispatcher = Dispatcher(lambda: config, self.table, backends, pool.service, self.tasks)
        self.pipeline = Pipeline(lambda: config, self.table, self.dispatcher, Accounting(self, self.audited.append))

    def count(self, key, model, prompt_tokens, completion_tokens, team, cost):
        self.counted.update(requests=1, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)

    def holds(self):
        loads, memory = self.dispatcher.loads, self.pipeline._transcripts
        reserved = sum(bucket.reserved for bucket in self.pipeline._limits._buckets.values())
        held = [loads.sent.total(), loads.waiting.total(), memory.limit - memory.left, reserved]
        return [*held, len(self.admission), self.admission.used]


class VirtualPool:
    """Its methods are synchronous, as those of `VirtualHost` are."""

    def __init__(self, routers=1, *, max_queue=100, **settings):
        self.host = VirtualHost((200,), max_queue=max_queue, crash_limit=10_000)
        self.servers, self.routes, self.clients = {}, {}, []
        self.service = service = ops.Service()
        service.on(ops.DEMAND, self._done)
        service.on(ops.PARDON_CRASH, self._done)
        service.on(ops.ESTIMATE_TOKENS, self._estimate)
        self.routers = [self.host.do(lambda: VirtualRouter(self, RouterConfig(**settings))) for _ in range(routers)]

    def add(self, alias, replicas=1, capacity=1, **fields):
        names = [f"{alias}{number}" for number in range(replicas)]
        for name in names:
            self.host.add(name, 2, capacity=capacity, always_on=True)
            self.servers[name] = Server(self.host.engines[name])
            self.host.engines[name].relay = self.servers[name].relay
        self.host.advance((START_S + 1) * replicas)
        targets = [Target(id=name, worker_id="host", readiness=Readiness.AWAKE, capacity=capacity) for name in names]
        self.routes[alias] = Route(alias=alias, targets=tuple(targets), **fields)
        self.change(alias)

    def change(self, alias, **fields):
        """Publish the model's first route with these changes."""
        update = RouteUpdate(epoch="", version=0, routes={alias: evolve(self.routes[alias], **fields)})
        for router in self.routers:
            self.host.do(lambda router=router: router.table._apply(update))

    def ask(self, model, tokens=2, *, router=0, key=ANYONE, prompt="Hello", **fields):
        client, router = Client(f"r{len(self.clients)}", tokens), self.routers[router]
        asked = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, **fields}
        body = JsonBody(json.dumps(asked).encode(), CHAT)

        async def dispatch():
            client.ticket = ticket = router.admission.admit(key.name, key.priority, client.end)
            try:
                ticket.take(len(body.data))
                request = InferenceRequest(id=client.name, endpoint=CHAT, key=key, body=body, began=self.host.now())
                return await router.pipeline.dispatch(request, client)
            finally:
                client.has_ended = True
                ticket.close()

        client.task = self.host.loop.create_task(dispatch())
        self.clients.append(client)
        self.host.advance(0)
        return client

    def close(self):
        self.host.close()

    async def _done(self, _):
        return Done()

    async def _estimate(self, query):
        await asyncio.sleep(0.1)
        return TokenEstimate(int(query.ran_s / TOKEN_S))
