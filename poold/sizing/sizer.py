"""How much memory a model gets on each of its devices."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

from attrs import frozen

from poold.domain.gpus import Device, DeviceKind
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import CacheShape, Layers, Measurement, ModelFacts
from poold.models.spec import ModelSpec
from poold.sizing.cache import Cache
from poold.util.units import GIB, gib

ASSUMED_RESIDUE = 3 * GIB // 2
"""What a sleeper keeps on each GPU, until it has been measured."""

DEFAULT_CACHE_TOKENS = 131_072
FULL_LENGTH_REQUESTS = 4
"""The most that a model on a CPU gets cache for, since sleep gives none of that RAM back."""
SHORTEST_CONTEXT = 2048
UNKNOWN_MODEL_FRACTION = 0.9
_SLEEPERS_PROVIDED_FOR = 3
_TYPICAL_REQUEST_TOKENS = 4096
# An engine rounds its cache down to whole blocks, and keeps one block for itself.
_SPARE_TOKENS = 256
# CUDA's total, of which the engine takes the fraction, is a little below NVML's.
_MARGIN = 0.02
# An engine with a growing cache wants its whole fraction free after its CUDA context and NCCL's buffers are allocated.
_BEFORE_THE_FRACTION = GIB // 2
_BEFORE_THE_FRACTION_WITH_NCCL = 2 * GIB


class Squeeze(Enum):
    """What is given up to make a model fit, from nothing to the most."""

    NOTHING = auto()
    CONTEXT = auto()
    ROOM_FOR_SLEEPERS = auto()


@frozen(slots=False)
class Sizer:
    """Sizes one model over `count` devices like `device`.

    The results are cached, since a pool has many equal devices.
    """

    spec: ModelSpec
    facts: ModelFacts
    device: Device
    count: int
    squeeze: Squeeze

    @cached_property
    def given(self) -> int | None:
        """The share that the user asked for."""
        if self.spec.memory_gib:
            return int(self.spec.memory_gib * GIB)
        fraction = self.spec.gpu_memory_utilization
        return self.device.share(fraction) if fraction else None

    @cached_property
    def least(self) -> int:
        """The smallest share with which the model runs."""
        if self.facts.weights_bytes is None:
            return self.given or (GIB if needs_memory(self.spec, self.facts) else 0)
        if self.given and self.squeeze is Squeeze.ROOM_FOR_SLEEPERS:
            # The overhead is only an estimate, so the user's share is refused only if the weights alone exceed it.
            return max(self.given, self.weights + (self.facts.cache_bytes or 0))
        return max(self.given or 0, self._fixed + self._least_cache)

    @cached_property
    def least_room(self) -> int:
        return self.least + self._kept_for_sleepers

    def fits(self, room: int) -> bool:
        return self.least_room <= room and self.least <= (self.given or room)

    def share(self, room: int) -> int:
        """What the model takes of `room`, which must fit."""
        return self.given or min(self._ample, max(room - self._left_free, self.least))

    def allocate(self, devices: tuple[int, ...], room: int) -> Allocation:
        share = self.share(room)
        context = self._context if self.facts.fixed_cache or self._context_is_capped else self.spec.max_model_len
        max_requests = cache_bytes = None
        if self.facts.weights_bytes is None:
            guessed = share and not self.given
            sums = "no estimate could be made from the model's files" if guessed else "as set"
        else:
            size = self._cache_in(share)
            lowered = self._lowered_context(size, share)
            context = lowered or context
            sums = self._sums(size, lowered or self._context)
            if lowered:
                sums += f"; max_model_len lowered from {self._context:,} to {lowered:,} to fit"
            if self.cache.has_states and (fitting := size // max(self.cache.request_bytes(1), 1)):
                max_requests = min(self.spec.slots, fitting)
            cache_bytes = self._known_cache(size)
            sums += f"; {self.facts.doubt}" if self.facts.doubt else ""
        fraction = self.spec.gpu_memory_utilization or share * 10_000 // self.device.total_bytes / 10_000
        return Allocation(
            devices=devices,
            fraction=fraction,
            max_model_len=context,
            max_requests=max_requests,
            cache_bytes=cache_bytes,
            sums=f"{gib(share)} ({fraction:.2f}) on each device: {sums}",
        )

    @cached_property
    def measured(self) -> Measurement:
        return self.facts.measured_on(self.device, self.count)

    @cached_property
    def weights(self) -> int:
        estimate = int((self.facts.weights_bytes or 0) * self._stage_share) // self.spec.tensor_parallel_on(self.count)
        offloaded = 0 if self.device.kind is DeviceKind.CPU else self.facts.offloaded_bytes
        return self.measured.weights_bytes or max(estimate - offloaded, 0)

    @cached_property
    def overhead(self) -> int:
        """The runtime's own memory, activations and CUDA graphs."""
        for known in (self.measured.overhead_bytes, self.facts.overhead_bytes):
            if known is not None:
                return known
        base = 5 * GIB // 2 if self.device.kind is DeviceKind.CPU else 3 * GIB // 2
        return base + self.weights // 20 + (2 * GIB if self.facts.sees_images else 0)

    @cached_property
    def cache(self) -> Cache:
        facts = self.facts
        shape = facts.cache or CacheShape(
            layers=(Layers(token_bytes=facts.kv_bytes_per_token, kv_heads=facts.kv_heads),)
        )
        scale = self._stage_share * (self.measured.cache_scale or 1)
        return Cache(shape, self.device, self.spec.tensor_parallel_on(self.count), scale)

    def cache_tokens(self, share: int) -> int | None:
        size = self._cache_in(share)
        context = self._lowered_context(size, share) or self._context
        return self.cache.tokens_in(size, context) if self.cache.request_bytes(context) else None

    def _cache_in(self, share: int) -> int:
        return self.facts.cache_bytes or max(share - self._fixed, 0)

    def _known_cache(self, size: int) -> int | None:
        """`size` is exact once the overhead has been measured. Before that, only the user's own choice is known."""
        if self.facts.fixed_cache or self.facts.cache_bytes:
            return None
        if (tokens := self.spec.kv_cache_tokens) and not self.facts.doubt:
            return min(size, int(self.cache.bytes_for(tokens + _SPARE_TOKENS, self._context) * (1 + _MARGIN))) or None
        measured = self.measured
        is_alike = measured.env_hash == self.spec.env_hash() and (measured.slots or 0) >= self.spec.slots
        is_exact = measured.overhead_bytes is not None and is_alike
        return size if size and is_exact else None

    def _lowered_context(self, size: int, share: int) -> int | None:
        if self.cache.request_bytes(self._context) <= size or self._shortest_context == self._context:
            return None
        if self.facts.fixed_cache or self.facts.cache_bytes:
            safe = size
        elif size >= self.cache.request_bytes(self._shortest_context):
            safe = size - int(share * _MARGIN)
        else:
            # The user's share is below the estimate, so the engine is left to find out what fits.
            return None
        return max(self.cache.longest_context(safe, self._context) // 1024 * 1024, self._shortest_context)

    def _sums(self, size: int, context: int) -> str:
        def mark(figure: float | None) -> str:
            return "" if figure is None else " (measured)"

        measured = self.measured
        sums = f"{gib(self.weights)} of weights{mark(measured.weights_bytes)}"
        sums += f" + {gib(self.overhead)} of overhead{mark(measured.overhead_bytes)}"
        if self.cache.request_bytes(context):
            tokens = f"{self.cache.tokens_in(size, context):,} tokens of {self.cache.token_bytes:,} bytes"
            tokens += "" if self.cache.is_plain else ", plus windows and states"
            sums += f" + {gib(size)} of KV cache ({tokens}{', measured' if measured.cache_scale else ''})"
        if measured.residue_bytes is not None:
            sums += f"; asleep it keeps {gib(measured.residue_bytes)} (measured)"
        return sums

    @cached_property
    def _ample(self) -> int:
        """The share that the model gets if there is room."""
        spec, facts, total = self.spec, self.facts, self.device.total_bytes
        if not needs_memory(spec, facts):
            return 0
        if facts.fixed_cache and facts.weights_bytes is not None:
            return self._fixed + self.cache.request_bytes(self._context)
        if facts.weights_bytes is not None and self._chosen_cache:
            return self._with_margin(self._chosen_cache)
        if spec.exclusive and self.device.kind is not DeviceKind.CPU:
            return total
        if facts.weights_bytes is None or self._cache_is_unknown:
            return max(self.device.share(UNKNOWN_MODEL_FRACTION), self.least)
        half = (total - self._kept_for_sleepers - GIB) // 2
        one_request = self._with_margin(self.cache.request_bytes(self._context))
        if one_request > half:
            # Two such models never stay awake together, and one short context alone would serve one client at a time.
            return max(one_request, self._with_margin(self._default_cache // 4))
        return max(one_request, min(self._with_margin(self._default_cache), half))

    @property
    def _default_cache(self) -> int:
        on_cpu = self.device.kind is DeviceKind.CPU
        requests = min(self.spec.slots, FULL_LENGTH_REQUESTS) if on_cpu else self.spec.slots
        context = self._context
        if self.cache.has_states:
            # A state is as large for a short request as for a long one, so one long context would hold too few.
            context = min(context, _TYPICAL_REQUEST_TOKENS)
        return self.cache.bytes_for(min(DEFAULT_CACHE_TOKENS, requests * context), context)

    @cached_property
    def _chosen_cache(self) -> int | None:
        """The size of the cache that the user asked for."""
        tokens = self.spec.kv_cache_tokens
        return self.facts.cache_bytes or (self.cache.bytes_for(tokens, self._context) if tokens else None)

    @property
    def _least_cache(self) -> int:
        if self._cache_is_unknown:
            return self._chosen_cache or self.weights // 10
        return self._chosen_cache or self.cache.request_bytes(self._shortest_context)

    @property
    def _cache_is_unknown(self) -> bool:
        return bool(self.facts.doubt) and not self.cache.request_bytes(1)

    def _with_margin(self, cache: int) -> int:
        return int((self._fixed + cache) * (1 + _MARGIN))

    @property
    def _context_is_capped(self) -> bool:
        """A cache must hold one whole context, so a smaller `kv_cache_tokens` shortens the context."""
        return self._context < (self.spec.max_model_len or self.facts.context)

    @property
    def _context(self) -> int:
        context = self.spec.max_model_len or self.facts.context
        if self.facts.fixed_cache:
            # Such an engine shortens a context that is beyond the model's, so more cache would be wasted.
            return min(context, self.facts.context or context)
        return min(context, self.spec.kv_cache_tokens or context)

    @property
    def _shortest_context(self) -> int:
        if self.spec.max_model_len or (self.squeeze is Squeeze.NOTHING and not self.facts.cache_bytes):
            return self._context
        return min(self._context, SHORTEST_CONTEXT)

    @property
    def _fixed(self) -> int:
        return self.weights + self.overhead

    @property
    def _stage_share(self) -> float:
        """The share of the layers that the devices of one stage hold."""
        if self.device.kind is DeviceKind.CPU:
            return 1 / self.spec.hosts if self.spec.tensor_parallel_on(self.count) == 1 else 1
        return self.facts.share_on_gpus / self.spec.rules.parallelism(self.spec).stages

    @cached_property
    def _left_free(self) -> int:
        if self.device.kind is DeviceKind.CPU or self.facts.fixed_cache:
            return self._kept_for_sleepers
        has_nccl = self.count * self.spec.hosts > 1
        return max(self._kept_for_sleepers, _BEFORE_THE_FRACTION_WITH_NCCL if has_nccl else _BEFORE_THE_FRACTION)

    @cached_property
    def _kept_for_sleepers(self) -> int:
        unneeded = self.given or self.spec.exclusive or self.device.kind is DeviceKind.CPU
        if unneeded or self.squeeze is Squeeze.ROOM_FOR_SLEEPERS:
            return 0
        return min(_SLEEPERS_PROVIDED_FOR * ASSUMED_RESIDUE, self.device.total_bytes // 8)


def device_counts(spec: ModelSpec, facts: ModelFacts, available: int, *, on_cpu: bool = False) -> Iterator[int]:
    """The numbers of devices on each host over which the model can be spread, the fewest first."""
    yield max((spec.tensor_parallel_size or 1) // spec.hosts, 1) if on_cpu else spec.fewest_gpus
    if not (spec.gpu_id or spec.tensor_parallel_size or facts.weights_bytes is None):
        heads, kv_heads, groups = facts.attention_heads, facts.kv_heads, spec.tensor_groups
        for ranks in range(2, available * spec.hosts // groups + 1):
            count, left_over = divmod(ranks * groups, spec.hosts)
            if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0) and not left_over:
                yield count


def needs_memory(spec: ModelSpec, facts: ModelFacts) -> bool:
    return bool(spec.memory_gib or spec.gpu_memory_utilization or facts.weights_bytes or spec.rules.needs_memory)


def needs_device(spec: ModelSpec, facts: ModelFacts) -> bool:
    return bool(needs_memory(spec, facts) or spec.gpu_id or spec.exclusive or spec.tensor_parallel_size)
