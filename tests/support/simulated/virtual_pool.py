"""Real pipelines, workers and relays on a virtual clock. Only the sockets and the engines are in memory."""

import asyncio
import json
from array import array
from collections import Counter
from types import SimpleNamespace

from attrs import evolve

from poold.batch.feeder import Feeder
from poold.config.schema import BatchConfig, RouterConfig
from poold.domain.access import KeySpec
from poold.domain.admission import Admission
from poold.domain.endpoints import CHAT
from poold.domain.inference import NotDelivered, UpstreamFailed
from poold.net.client.relay import relay
from poold.router.admission.body import JsonBody
from poold.router.allowances.leases import Leases
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.backends import Backends, LocalWorker
from poold.router.dispatch.request import ReplyWriter, Request
from poold.router.pipeline import STAGES, Pipeline
from poold.router.stages.base import Context
from poold.router.stages.failover import Failover
from poold.router.stages.resume import Transcribe
from poold.router.table import RouteTable
from poold.util.tasks import Tasks
from poold.wire import operations as ops
from poold.wire.daemons import TokenEstimate
from poold.wire.messages import Done
from poold.wire.routes import Policy, Readiness, Route, RouteUpdate, Target
from tests.support.simulated.virtual import START_S, VirtualHost

TOKEN_S = 0.5
ANYONE = KeySpec(name="anyone")


def words(count, first=0):
    return "".join(f" w{number}" for number in range(first, count + first))


def body_of(model, prompt="Hello", tokens=2, **fields):
    return json.dumps(
        {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, **fields}
    ).encode()


class Server:
    """The `Upstream` of one virtual engine. A token is a word, and the prompt "poison" crashes the engine."""

    name, host_header, is_peer = "the engine", b"engine", True

    def __init__(self, engine):
        self.faults = []
        """For each coming request: the tokens after which it fails, and how."""
        self.bodies, self.books = [], []
        self._engine = engine

    async def relay(self, call, sink):
        if self._engine.exited:
            raise NotDelivered("dead")
        return await relay(self, call, sink)

    async def send(self, exchange):
        exchange.write_to(wire := _Wire())
        asked = json.loads(wire.data.partition(b"\r\n\r\n")[2])
        prompt = sum(len(message["content"].split()) for message in asked["messages"])
        self.bodies.append(asked)
        self._engine.requests.add(exchange)
        try:
            return await self._generate(exchange, asked, prompt)
        finally:
            self._engine.requests.discard(exchange)

    async def _generate(self, exchange, asked, prompt):
        fails_at, fault = self.faults.pop(0) if self.faults else (None, None)
        last, count, streams = asked["messages"][-1], asked.get("stops_after", asked["max_tokens"]), asked.get("stream")
        first = len(last["content"].split()) if last["role"] == "assistant" else 0
        usage = {"prompt_tokens": prompt, "completion_tokens": count}
        if fault in (400, 500):
            return _reply(exchange, fault, {"error": {"message": "No."}})
        entry = SimpleNamespace(prompt=last["content"], streams=streams, most=count, tokens=0, is_whole=False)
        self.books.append(entry)
        if streams:
            exchange.on_head(200, {b"content-type": b"text/event-stream"}, self)
        for number in range(count):
            await asyncio.sleep(TOKEN_S)
            if asked["messages"][0]["content"] == "poison":
                self._engine.crash()
            if number == fails_at or exchange not in self._engine.requests:
                raise UpstreamFailed("The connection broke.", in_doubt=True)
            entry.tokens, entry.is_whole = number + 1, number + 1 == count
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
        super().__init__()
        self.name, self.tokens, self.received, self.has_ended = name, tokens, b"", False

    def write(self, events):
        assert not self.has_ended
        self.received += b"".join(event.data for event in events)

    def set_limits(self, headers):
        self.limits = headers

    def evict(self, error):
        self.scope.cancel(error)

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
    def __init__(self, pool, config, stages, place):
        self.name, self.usage = f"router{place}", None
        self.audited, self.counted, self.lost_at = [], Counter(), set()
        self.admission = Admission(100, 1000)
        self.tasks, self.table = tasks, table = Tasks(), RouteTable()
        self.leases = Leases(self.name, lambda: table.policy)
        self.backends = Backends(
            table, {"host": LocalWorker(pool.host.supervisor, pool.service)}, None, lambda: 1, tasks
        )
        context = Context(
            config=lambda: config,
            table=table,
            leases=self.leases,
            backends=self.backends,
            manager=pool.service,
            tasks=tasks,
        )
        self.accounting = Accounting(self.count, self.audited.append, self.backends, tasks, context.now)
        self.pipeline = Pipeline(context, self.accounting, stages)

    def count(self, key, model, prompt_tokens, completion_tokens, cost, requests):
        if requests:
            self.counted.update(requests=requests, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)
        else:
            self.lost_at.add(model)
        if self.usage:
            self.usage.count(key, model, prompt_tokens, completion_tokens, cost, requests)

    def holds(self):
        loads, stages = self.backends.loads, self.pipeline.stages
        return {
            "loads": loads.sent.total() + loads.waiting.total(),
            "transcripts": stages[Transcribe].room.limit - stages[Transcribe].room.left,
            "tokens": sum(meter.reserved + len(meter.waiting) for meter in self.leases.meters),
            "suspects": len(stages[Failover].blame.on_trial) + len(stages[Failover].isolation.instances),
            "tickets": len(self.admission) + self.admission.used,
        }


class Batch:
    """A `LineSource` whose lines are in memory."""

    is_held = False

    def __init__(self, pool, name, key, bodies):
        self.name, self.key, self.bodies, self.results = name, key, bodies, {}
        self.charges = []
        self._loop = pool.host.loop

    def hold(self, seconds, reason):
        self.is_held = True
        self._loop.call_later(seconds, setattr, self, "is_held", False)

    async def request_for(self, span, background):
        body, name = JsonBody(self.bodies[span.offset], CHAT), f"{self.name}-{span.offset}"
        return Request(
            id=name,
            endpoint=CHAT,
            key=self.key,
            client="batch",
            began=self._loop.time(),
            body=body,
            background=background,
        )

    def finish(self, request, outcome):
        assert self.results.setdefault(request.id, outcome) is outcome
        self.charge(outcome)

    def charge(self, outcome):
        self.charges += filter(None, [outcome.charge])


class VirtualPool:
    """Its methods are synchronous, as those of `VirtualHost` are."""

    def __init__(self, routers=1, *, max_queue=100, stages=STAGES, **settings):
        self.host = VirtualHost((200,), max_queue=max_queue, crash_limit=10_000)
        self.servers, self.routes, self.clients, self.batches = {}, {}, [], []
        self.service = service = ops.Service()
        service.on(ops.DEMAND, self._done)
        service.on(ops.PARDON_CRASH, self._done)
        service.on(ops.ESTIMATE_TOKENS, self._estimate)
        self.routers = [
            self.host.do(lambda place=place: VirtualRouter(self, RouterConfig(**settings), stages, place))
            for place in range(routers)
        ]
        first = self.routers[0]
        self.feeder = self.host.do(
            lambda: Feeder(first.pipeline, first.table, self, lambda: BatchConfig(quiet_s=1), first.tasks)
        )

    def add(self, alias, replicas=1, capacity=1, **fields):
        names = [f"{alias}{number}" for number in range(replicas)]
        for name in names:
            self.host.add(name, 2, capacity=capacity, always_on=True)
            self.servers[name] = Server(self.host.engines[name])
            self.host.engines[name].relay = self.servers[name].relay
        self.host.advance((START_S + 1) * replicas)
        targets = [Target(id=name, worker_id="host", readiness=Readiness.AWAKE, capacity=capacity) for name in names]
        self.routes[alias] = Route(alias=alias, targets=tuple(targets), **{"engine": "vllm", **fields})
        self.change(alias)

    def change(self, alias, **fields):
        """Publish the model's first route with these changes."""
        update = RouteUpdate(epoch="", version=0, routes={alias: evolve(self.routes[alias], **fields)})
        for router in self.routers:
            self.host.do(lambda router=router: router.table.apply(update))

    def ask(self, model, tokens=2, *, router=0, key=ANYONE, prompt="Hello", **fields):
        client, router = Client(f"r{len(self.clients)}", tokens), self.routers[router]
        client.router = router
        body = JsonBody(body_of(model, prompt, tokens, **fields), CHAT)

        async def dispatch():
            client.ticket = ticket = router.admission.admit(key.name, key.priority, client)
            try:
                ticket.take(len(body.data))
                ticket.body = body
                request = Request(
                    id=client.name, endpoint=CHAT, key=key, body=body, began=self.host.now(), ticket=ticket
                )
                return await router.pipeline.dispatch(request, client)
            finally:
                client.has_ended = True
                ticket.close()

        client.task = self.host.loop.create_task(dispatch())
        self.clients.append(client)
        self.host.advance(0)
        return client

    def submit(self, model, prompts, key=ANYONE):
        """A batch with a line for each prompt. It runs at the first router."""
        batch = Batch(self, f"b{len(self.batches)}", key, [body_of(model, prompt) for prompt in prompts])
        spans = array("q", [number for place, body in enumerate(batch.bodies) for number in (place, len(body))])
        self.batches.append(batch)
        self.host.do(lambda: self.feeder.add(batch, {model: spans}))
        return batch

    def set_policy(self, **fields):
        for router in self.routers:
            router.table.policy = Policy(**fields)

    def set_batch_replicas(self, alias, count):
        pass

    def close(self):
        self.host.close()

    async def _done(self, _):
        return Done()

    async def _estimate(self, query):
        await asyncio.sleep(0.1)
        return TokenEstimate(int(query.ran_s / TOKEN_S))
