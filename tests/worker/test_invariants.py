"""Random requests, crashes, orders and clock steps against the real instances, slots, planner and scheduler."""

import logging

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from poold.domain.errors import Code, PoolError
from poold.domain.models.level import Level
from poold.worker.instance.lifecycle import MOVING, TRANSITIONS, Phase
from tests.support.simulated.virtual import SLEEP_S, START_S, STOP_S, VirtualHost

LONGEST_REQUEST_S = 30
MIN_AWAKE_S = PAUSE_AFTER_S = 10
HOLD_S = 30
ENDLESS_S = 3000

shapes = st.fixed_dictionaries(
    {
        "gib": st.sampled_from([2, 6, 11, 11, 13, 18, 21]),
        "gpus": st.sampled_from([(0,), (0,), (1,), (0, 1), (1, 2)]),
        "priority": st.sampled_from([0, 0, 1, 2]),
        "capacity": st.sampled_from([1, 2, 256]),
    }
)
pick = st.integers(0, 1000)


class Worker(RuleBasedStateMachine):
    host = None

    @initialize(
        models=st.lists(shapes, min_size=2, max_size=7),
        always_on_gib=st.sampled_from([0, 0, 2, 6]),
        sleep_ram_gib=st.sampled_from([None, 24, 0]),
        min_awake_s=st.sampled_from([0, MIN_AWAKE_S]),
        pause_after_s=st.sampled_from([0, PAUSE_AFTER_S, PAUSE_AFTER_S]),
        single_process=st.sampled_from([(), (), (), (1,)]),
    )
    def set_up(self, models, always_on_gib, sleep_ram_gib, min_awake_s, pause_after_s, single_process):
        ladder = {"level1_after_s": 20, "level2_after_s": 60, "unload_after_s": 300, "min_awake_s": min_awake_s}
        ladder |= {"pause_after_s": pause_after_s, "priority_hold_s": HOLD_S}
        self.host = VirtualHost(
            (24, 24, 24), sleep=ladder, sleep_ram_gib=sleep_ram_gib, crash_limit=10_000, single_process=single_process
        )
        self.host.pinned_per_weight = 1.9
        self.requests = []
        self.crashed = set()
        self.stopped = set()
        self.room = 23.5 - always_on_gib
        if always_on_gib:
            self.watch(self.host.add("pinned", always_on_gib, always_on=True))
            self.host.advance(START_S + 1)
        self.shapes = {f"m{number}": shape for number, shape in enumerate(models)}
        for alias, shape in self.shapes.items():
            self.watch(self.host.add(alias, **shape))
        # Level 1 is always to be had, and no sleeper ever has to be unloaded.
        beside_sleepers = max(shape["gib"] for shape in models) + 1.5 * len(models) <= self.room
        self.always_pauses = pause_after_s and sleep_ram_gib is None and beside_sleepers and not single_process
        self.waiting_since = {}

    def watch(self, instance):
        """Invariant 1: every change of phase is a row of the table."""
        phases = [instance.phase]
        announce = instance.changes.announce

        def check():
            if instance.phase is not phases[-1]:
                self.host.check(instance.phase in TRANSITIONS[phases[-1]].values(), f"{phases[-1]} to {instance.phase}")
                phases.append(instance.phase)
            announce()

        instance.changes.announce = check

    def longest_wait_s(self):
        """The bound of docs/models/sleep.md. Where every model can pause, no request's length is part of it."""
        finish_s = PAUSE_AFTER_S if self.always_pauses else 2 * LONGEST_REQUEST_S + PAUSE_AFTER_S
        turn_s = START_S + MIN_AWAKE_S + finish_s + SLEEP_S + STOP_S
        has_priorities = len({shape["priority"] for shape in self.shapes.values()}) > 1
        return 3 * HOLD_S * has_priorities + len(self.shapes) * turn_s * (1 if self.always_pauses else 2)

    def advance(self, seconds):
        """Invariant 5: a model with requests is never off its GPUs for longer than the bound."""
        host, until = self.host, self.host.now() + seconds
        while True:
            for alias, instance in host.supervisor.instances.items():
                engine, slots = host.engines[alias], instance.slots
                # A crash begins a wait of its own, with a back-off.
                is_waiting = engine.level is not Level.ACTIVE and (slots.queued or slots.inflight)
                if not is_waiting or alias in self.crashed or engine.awake_at >= self.waiting_since.get(alias, 1e99):
                    self.waiting_since.pop(alias, None)
                elif host.now() - self.waiting_since.setdefault(alias, host.now()) > self.longest_wait_s():
                    raise AssertionError(f"{alias} has waited since {self.waiting_since[alias]}: {host.history[-30:]}")
            host.advance(min(until - host.now(), 10))
            if host.now() >= until - 1e-6:
                return

    def alias(self, number):
        return list(self.shapes)[number % len(self.shapes)]

    def never_fits(self, alias):
        return 0 in self.shapes[alias]["gpus"] and self.shapes[alias]["gib"] > self.room

    @rule(which=pick, count=st.integers(1, 4), takes_s=st.sampled_from([0.1, 5, LONGEST_REQUEST_S]))
    def request(self, which, count, takes_s):
        alias = self.alias(which)
        self.requests += [(alias, self.host.request(alias, takes_s, patience_s=1e6)) for _ in range(count)]

    @precondition(lambda self: self.always_pauses and not self.stopped)
    @rule(which=pick)
    def endless_generation(self, which):
        self.requests.append((self.alias(which), self.host.request(self.alias(which), ENDLESS_S, patience_s=1e6)))

    @rule(which=pick, takes_s=st.sampled_from([2, LONGEST_REQUEST_S]))
    def compete_with_an_endless_load(self, which, takes_s):
        """Invariant 5: a request gets its turn although every other model is never without work."""
        host, alias = self.host, self.alias(which)
        ahead = sum(not task.done() for name, task in self.requests if name == alias)
        if ahead >= self.shapes[alias]["capacity"] and self.always_pauses:
            # It would wait for a slot that an endless generation may hold.
            return
        deadline = host.now() + (2 * ahead + 2) * (self.longest_wait_s() + 60)
        task = host.request(alias, 1, patience_s=1e6)
        self.requests.append((alias, task))
        load = {other: [] for other in self.shapes if other != alias}
        while not task.done():
            assert host.now() < deadline, f"{alias} starves"
            for other, running in load.items():
                running[:] = [each for each in running if not each.done()]
                if len(running) < 3 and other not in self.stopped and not self.never_fits(other):
                    running.append(host.request(other, takes_s, patience_s=1e6))
                    self.requests.append((other, running[-1]))
            self.advance(takes_s / 2)

    @rule(which=pick)
    def client_leaves(self, which):
        if waiting := [task for _, task in self.requests if not task.done()]:
            waiting[which % len(waiting)].cancel()

    @rule(seconds=st.sampled_from([0, 0.3, 1, 2.5, 10, 45, 400]))
    def time_passes(self, seconds):
        self.advance(seconds)

    @rule(which=pick)
    def engine_crashes(self, which):
        self.crashed.add(self.alias(which))
        self.host.do(self.host.engines[self.alias(which)].crash)

    @rule(which=pick, level=st.sampled_from(Level))
    def operator_asks_for_a_level(self, which, level):
        if instance := self.host.supervisor.instances.get(self.alias(which)):
            self.requests.append((instance.id, self.host.loop.create_task(self.host.supervisor.sleep(instance, level))))

    @rule(which=st.integers(0, 30))
    def operator_stops(self, which):
        if instance := self.host.supervisor.instances.get(f"m{which}"):
            self.stopped.add(instance.id)
            self.host.do(instance.retire)

    @invariant()
    def the_engines_have_no_complaint(self):
        """Invariants 2, 3 and 4."""
        assert self.host.violations == []

    @invariant()
    def nothing_is_evicted_for_a_model_that_cannot_fit(self):
        stories = [event.message for event in self.host.events.after(0) if event.kind == "evicted"]
        assert not [
            each for each in stories for alias in self.shapes if self.never_fits(alias) and f" {alias};" in each
        ]

    def teardown(self):
        if self.host is None:
            return
        host = self.host
        try:
            self.advance(600)
            host.advance(20_000 + 2 * ENDLESS_S * sum(not task.done() for _, task in self.requests))
            assert host.violations == []
            for alias, task in self.requests:
                assert task.done(), f"a request for {alias} was never answered"
                error = None if task.cancelled() else task.exception()
                excuses = {
                    Code.ENGINE_FAILED: alias in self.crashed,
                    Code.MODEL_NOT_FOUND: alias in self.stopped,
                    Code.RESOURCE_INSUFFICIENT: self.never_fits(alias),
                }
                assert error is None or (isinstance(error, PoolError) and excuses.get(error.code)), repr(error)
            assert not self.stopped & host.supervisor.instances.keys()
            for instance in host.supervisor.instances.values():
                assert (instance.slots.inflight, instance.slots.queued) == (0, 0)
                assert instance.phase not in MOVING
                resting = Phase.ACTIVE if instance.spec.always_on else Phase.UNLOADED
                assert instance.phase is resting or self.never_fits(instance.id)
        finally:
            host.close()


@pytest.fixture(autouse=True)
def no_unexpected_errors(caplog):
    caplog.set_level(logging.ERROR, "poold")
    yield
    assert [record for record in caplog.get_records("call") if record.name.startswith("poold")] == []


TestWorker = pytest.mark.slow(seed(20261225)(Worker).TestCase)
TestWorker.settings = settings(
    max_examples=100, stateful_step_count=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
