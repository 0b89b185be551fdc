"""Gives a scenario's models the sizes of their files, and the times that follow from those."""

import asyncio
from collections.abc import Mapping

from attrs import evolve, frozen

from poold.config.catalog import Catalog
from poold.config.schema import Config
from poold.domain.errors import invalid
from poold.domain.failures import EngineFailure
from poold.domain.models.facts import ModelFacts
from poold.models.spec import ModelSpec
from poold.simulation.scenario import Scenario, Timings

# What a step takes beside moving the weights. These fit the times that vLLM has published for an A100.
_START_S = 40
_SLEEP_OR_WAKE_S = 0.2
_RELOAD_S = 0.5
# An engine's first sleep at level 1 pins the RAM for its weights.
_PINNED_GB_PER_S = 1.6
_READ_AT_ONCE = 4


@frozen(kw_only=True)
class Bandwidth:
    """In GB a second. The defaults are what PCIe 4.0 x16 and one NVMe disk carry in practice."""

    pcie_gb_per_s: float = 20
    disk_gb_per_s: float = 4

    def timings(self, weights_bytes: int, gpus: int, others: Timings) -> Timings:
        """Each GPU copies its part over its own link, and all read from one disk."""
        whole_gb, part_gb = weights_bytes / 1e9, weights_bytes / 1e9 / gpus
        copy_s, read_s = part_gb / self.pcie_gb_per_s, whole_gb / self.disk_gb_per_s
        return evolve(
            others,
            start_s=_START_S + max(read_s, copy_s),
            sleep_s=_SLEEP_OR_WAKE_S + copy_s,
            wake1_s=_SLEEP_OR_WAKE_S + copy_s,
            wake2_s=_RELOAD_S + max(read_s, copy_s),
            read_s=read_s,
            copy_s=copy_s,
            pin_s=part_gb / _PINNED_GB_PER_S,
        )


async def facts_in(config: Config, environ: Mapping[str, str]) -> dict[str, ModelFacts]:
    """Read the models' files as a worker does, which downloads no weights. Raises `PoolError`."""
    catalog, turn = Catalog(config, environ), asyncio.Semaphore(_READ_AT_ONCE)

    async def read(spec: ModelSpec) -> ModelFacts | EngineFailure:
        try:
            async with turn:
                return await catalog.engine_for(spec).inspect(spec)
        except EngineFailure as failure:
            return failure

    found = {}
    for alias, facts in zip(config.models, await asyncio.gather(*map(read, config.models.values())), strict=True):
        if isinstance(facts, EngineFailure):
            raise invalid(f"{alias!r} cannot be sized. {facts.message}")
        if facts.weights_bytes:
            found[alias] = facts
    return found


def with_sizes(scenario: Scenario, facts: Mapping[str, ModelFacts], bandwidth: Bandwidth) -> Scenario:
    """`facts` are by alias. Raises `PoolError` for a model that fits on no host."""
    scenario, specs, measured = evolve(scenario, facts=dict(facts)), {}, {}
    for spec in (each for each in scenario.models.values() if each.alias in facts):
        # The sizer takes the place of the share that a model of unknown size is given.
        given = scenario.config.models.get(spec.alias)
        sized = evolve(spec, gpu_memory_utilization=given.gpu_memory_utilization if given else None)
        gpus = len(scenario.allocation_of(sized).devices)
        specs[spec.alias] = evolve(sized, tensor_parallel_size=sized.tensor_parallel_on(gpus)) if gpus > 1 else sized
        measured[spec.alias] = bandwidth.timings(facts[spec.alias].weights_bytes or 0, gpus, scenario.timings)
    models = {name: specs.get(spec.alias, spec) for name, spec in scenario.models.items()}
    return evolve(scenario, models=models, measured=measured)
