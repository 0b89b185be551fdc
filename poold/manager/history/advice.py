"""What an operator could change, each with its evidence and its command."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from shlex import join

from poold.domain.events import EventKind
from poold.domain.models.weights import HeldWeights
from poold.util.units import GIB
from poold.wire.history.report import Advice, PoolReport
from poold.wire.messages import ModelView

_OFTEN = 2
_MORE_MEMORY = 1.25
_ASSUMED_CONTEXT = 32_768
_CONTEXTS_IN_A_CACHE = 8


def advise(
    report: PoolReport,
    models: Mapping[str, ModelView],
    events: Counter[tuple[str, str]],
    weights: Sequence[HeldWeights],
) -> tuple[Advice, ...]:
    """`events` counts them by kind and model."""
    return (
        *_idle(report, models),
        *_rivals(report, models, events),
        *_small_caches(models.values(), events),
        *_unneeded(weights),
    )


def _idle(report: PoolReport, models: Mapping[str, ModelView]) -> Iterator[Advice]:
    used = {each.model for each in report.models if each.requests or each.busy_gpu_hours}
    for figures in report.models:
        model = models.get(figures.model)
        if (
            model
            and model.always_on
            and model.created_at < report.until
            and used.isdisjoint((model.alias, *model.loras))
        ):
            yield Advice(
                kind="idle_always_on",
                models=(model.alias,),
                message=f"{model.alias} is always_on, but nobody used it. Let it sleep.",
                evidence=f"It had no request in {figures.awake_gpu_hours:.3g} GPU hours awake.",
                command=join(["poold", "models", "set", model.alias, "always_on=false"]),
            )


def _rivals(report: PoolReport, models: Mapping[str, ModelView], events: Counter[tuple[str, str]]) -> Iterator[Advice]:
    delays: dict[tuple[str, str], tuple[int, float]] = {}
    for figures in report.models:
        for waits in figures.waits:
            count, seconds = delays.get(pair := (figures.model, waits.held_by or ""), (0, 0))
            delays[pair] = count + waits.requests, seconds + waits.wait_s
    for (one, other), (count, seconds) in delays.items():
        evictions = [events[EventKind.EVICTED, each] for each in (one, other)]
        if (
            one < other
            and (back := delays.get((other, one)))
            and min(evictions) >= _OFTEN
            and {one, other} <= {*models}
        ):
            yield Advice(
                kind="evicting_each_other",
                models=(one, other),
                message=f"{one} and {other} keep evicting each other. Give them less memory, or more GPUs.",
                evidence=f"They were evicted {evictions[0]:,} and {evictions[1]:,} times. {count + back[0]:,} requests "
                f"for the one waited {seconds + back[1]:,.1f} s in all while the other held the GPU.",
                command="poold simulate --pool --add-hosts 1",
            )


def _small_caches(models: Iterable[ModelView], events: Counter[tuple[str, str]]) -> Iterator[Advice]:
    for model in models:
        if count := events[EventKind.CACHE_FULL, model.alias]:
            yield Advice(
                kind="small_cache",
                models=(model.alias,),
                message=f"The KV cache of {model.alias} is too small, so requests are computed again. Make it larger.",
                evidence=f"Times that its engines reported a cache that keeps running out: {count:,}.",
                command=join(["poold", "models", "set", model.alias, _larger_cache(model)]),
            )


def _larger_cache(model: ModelView) -> str:
    if model.memory_gib:
        return f"memory_gib={model.memory_gib * _MORE_MEMORY:.3g}"
    if model.gpu_memory_utilization:
        return f"gpu_memory_utilization={min(model.gpu_memory_utilization * _MORE_MEMORY, 0.95):.2f}"
    contexts = (each.profile.max_model_len for each in model.instances if each.profile)
    context = model.max_model_len or next(filter(None, contexts), _ASSUMED_CONTEXT)
    return f"kv_cache_tokens={2 * model.kv_cache_tokens if model.kv_cache_tokens else _CONTEXTS_IN_A_CACHE * context}"


def _unneeded(weights: Iterable[HeldWeights]) -> Iterator[Advice]:
    if spare := [each for each in weights if each.downloaded and not (each.in_use or each.models or each.progress)]:
        largest = sorted(spare, key=lambda each: -each.bytes)[:5]
        yield Advice(
            kind="unneeded_weights",
            models=(),
            message=f"No model needs {sum(each.bytes for each in spare) / GIB:,.1f} GiB of weights. Remove them.",
            evidence=f"The largest are {', '.join(f'{each.source} on {each.worker_id}' for each in largest)}.",
            command="poold weights prune",
        )
