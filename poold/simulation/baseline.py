"""The baseline: engines that cannot sleep, and are stopped to make room, the least recently used first.

It has advantages that a real system would lack. Any model starts on any GPUs of the pool, an engine takes any
number of requests at once, no start waits for the disk, and the busiest models are loaded at first.
"""

from collections import Counter

from attrs import define, field

from poold.models.spec import ModelSpec
from poold.simulation.outcome import REFUSED, Run
from poold.simulation.scenario import Scenario


@define(eq=False)
class _Engine:
    share: float
    ready_at: float = 0
    busy_until: float = 0
    gpus: list["_Gpu"] = field(factory=list)


@define(eq=False)
class _Gpu:
    engines: list[_Engine] = field(factory=list)

    def victims(self, room: float) -> list[_Engine]:
        """The engines that must stop so that the rest fit into `room`."""
        staying = sorted(self.engines, key=lambda engine: engine.busy_until)
        stopped = []
        while staying and sum(engine.share for engine in staying) > room:
            stopped.append(staying.pop(0))
        return stopped

    def free_since(self, room: float) -> float:
        return max((engine.busy_until for engine in self.victims(room)), default=-1)


def stop_and_start(scenario: Scenario, gpus: int) -> Run:
    pool, run = [_Gpu() for _ in range(gpus)], Run([])
    usable = 1 - scenario.config.worker.reserve_gib / scenario.gpu_gib
    engines: dict[str, _Engine] = {}
    shares = {spec.alias: scenario.allocation_of(spec).fraction for spec in scenario.models.values()}

    def choose(spec: ModelSpec) -> tuple[float, list[_Gpu], list[_Engine]]:
        share = shares[spec.alias]
        count, room = spec.fewest_gpus, usable - share
        if count > gpus or spec.rules.is_remote:
            return share, [], []
        chosen = sorted(pool, key=lambda gpu: gpu.free_since(room))[:count]
        return share, chosen, list(dict.fromkeys(victim for gpu in chosen for victim in gpu.victims(room)))

    def load(alias: str, engine: _Engine) -> None:
        engines[alias] = engine
        for gpu in engine.gpus:
            gpu.engines.append(engine)

    for name, _ in Counter(arrival.model for arrival in scenario.arrivals).most_common():
        spec = scenario.models[name]
        share, chosen, victims = choose(spec)
        if chosen and not victims and spec.alias not in engines:
            load(spec.alias, _Engine(share, gpus=chosen))

    for arrival in scenario.arrivals:
        spec = scenario.models[arrival.model]
        if spec.rules.is_remote:
            run.waits.append(0)
            continue
        if spec.alias not in engines or not engines[spec.alias].gpus:
            (share, chosen, victims), timings = choose(spec), scenario.timings_of(spec.alias)
            begins = max([arrival.at, *(max(arrival.at, each.busy_until) + timings.stop_s for each in victims)])
            if not chosen or begins + timings.start_s - arrival.at > scenario.config.router.queue_timeout_s:
                run.waits.append(REFUSED)
                continue
            for victim in victims:
                while victim.gpus:
                    victim.gpus.pop().engines.remove(victim)
            load(spec.alias, _Engine(share, begins + timings.start_s, gpus=chosen))
            run.starts.append(begins)
        engine = engines[spec.alias]
        served_at = max(arrival.at, engine.ready_at)
        engine.busy_until = max(engine.busy_until, served_at + scenario.takes_s(arrival))
        run.waits.append(served_at - arrival.at)
        if served_at > arrival.at:
            run.found_cold.append(arrival.at)
    return run
