"""How much memory a model gets on each of its devices."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

from attrs import frozen

from poold.domain.gpus import Device, DeviceKind, GpuSet
from poold.domain.models.spec import ModelSpec
from poold.util.units import GIB, gib

ASSUMED_RESIDUE = 3 * GIB // 2
"""What a sleeper keeps on each GPU, until it has been measured."""

FULL_LENGTH_REQUESTS = 4
SHORTEST_CONTEXT = 2048
UNKNOWN_MODEL_FRACTION = 0.9
_SLEEPERS_PROVIDED_FOR = 3
# An engine with a growing cache wants its whole fraction free after its CUDA context and NCCL's buffers are allocated.
_BEFORE_THE_FRACTION = GIB // 2
_BEFORE_THE_FRACTION_WITH_NCCL = 2 * GIB


@frozen(kw_only=True)
class ModelFacts:
    """What a model's files say about the memory that it needs. Without weights there is no estimate."""

    weights_bytes: int | None = None
    kv_bytes_per_token: int = 0
    context: int = 0
    attention_heads: int = 0
    """The tensor-parallel size must divide this number. 0 allows any size."""
    kv_heads: int = 0
    """With more GPUs than KV heads, the cache is copied instead of divided."""
    quantized: bool = False
    sees_images: bool = False
    """The engine then reserves memory for the largest image that it accepts."""
    overhead_bytes: int | None = None
    """The engine's own memory on each device. None takes the default estimate."""
    fixed_cache: bool = False
    """The engine's KV cache holds exactly the context that it is given, however large its share."""
    share_on_gpus: float = 1
    """The share of the weights and the cache that goes to the GPUs. The rest stays in host RAM."""


@frozen(kw_only=True)
class Allocation:
    """An instance's devices, and its share of each. An instance that needs no memory has no devices."""

    devices: tuple[int, ...] = ()
    fraction: float = 0
    max_model_len: int | None = None
    """Set if the user chose the context, if it was lowered to fit, or if it fixes the size of the cache."""
    sums: str = "needs no GPU"

    @property
    def gpus(self) -> GpuSet:
        return GpuSet(index for index in self.devices if index >= 0)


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
            return max(self.given, self._weights)
        return max(self.given or 0, self._fixed + self._per_token * self._shortest_context)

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
        context = self._context if self.facts.fixed_cache else self.spec.max_model_len
        if self.facts.weights_bytes is None:
            guessed = share and not self.given
            sums = "no estimate could be made from the model's files" if guessed else "as set"
        else:
            cache = max(share - self._fixed, 0)
            sums = f"{gib(self._weights)} of weights + {gib(self._overhead)} of overhead"
            if self._per_token:
                tokens = cache // self._per_token
                sums += f" + {gib(cache)} of KV cache ({tokens:,} tokens of {self._per_token:,} bytes)"
                if self._shortest_context <= tokens < self._context:
                    # CUDA's total, of which the engine takes the fraction, is a little below NVML's.
                    safe = tokens if self.facts.fixed_cache else tokens - share // 50 // self._per_token
                    context = max(safe // 1024 * 1024, self._shortest_context)
                    sums += f"; max_model_len lowered from {self._context:,} to {context:,} to fit"
                elif self.facts.fixed_cache and tokens < self._context:
                    context = self._shortest_context
        fraction = self.spec.gpu_memory_utilization or share * 10_000 // self.device.total_bytes / 10_000
        return Allocation(
            devices=devices,
            fraction=fraction,
            max_model_len=context,
            sums=f"{gib(share)} ({fraction:.2f}) on each device: {sums}",
        )

    @cached_property
    def _ample(self) -> int:
        if self.facts.weights_bytes is None:
            return self.device.share(UNKNOWN_MODEL_FRACTION) if needs_memory(self.spec, self.facts) else 0
        contexts = 1 if self.facts.fixed_cache else FULL_LENGTH_REQUESTS
        return self._fixed + self._per_token * self._context * contexts

    @property
    def _context(self) -> int:
        return self.spec.max_model_len or self.facts.context

    @property
    def _shortest_context(self) -> int:
        if self.squeeze is Squeeze.NOTHING or self.spec.max_model_len:
            return self._context
        return min(self._context, SHORTEST_CONTEXT)

    @cached_property
    def _weights(self) -> int:
        return self._on_one_stage(self.facts.weights_bytes or 0) // self.spec.tensor_parallel_on(self.count)

    @property
    def _overhead(self) -> int:
        """The runtime's own memory, activations and CUDA graphs."""
        if self.facts.overhead_bytes is not None:
            return self.facts.overhead_bytes
        base = 5 * GIB // 2 if self.device.kind is DeviceKind.CPU else 3 * GIB // 2
        return base + self._weights // 20 + (2 * GIB if self.facts.sees_images else 0)

    @property
    def _fixed(self) -> int:
        return self._weights + self._overhead

    @cached_property
    def _per_token(self) -> int:
        ranks = self.spec.tensor_parallel_on(self.count)
        return self._on_one_stage(self.facts.kv_bytes_per_token) // min(ranks, self.facts.kv_heads or ranks)

    def _on_one_stage(self, size: int) -> int:
        if self.device.kind is DeviceKind.CPU:
            return size
        return int(size * self.facts.share_on_gpus) // self.spec.rules.parallelism(self.spec).stages

    @cached_property
    def _left_free(self) -> int:
        if self.device.kind is DeviceKind.CPU or self.facts.fixed_cache:
            return self._kept_for_sleepers
        return max(self._kept_for_sleepers, _BEFORE_THE_FRACTION_WITH_NCCL if self.count > 1 else _BEFORE_THE_FRACTION)

    @cached_property
    def _kept_for_sleepers(self) -> int:
        unneeded = self.given or self.spec.exclusive or self.device.kind is DeviceKind.CPU
        if unneeded or self.squeeze is Squeeze.ROOM_FOR_SLEEPERS:
            return 0
        return min(_SLEEPERS_PROVIDED_FOR * ASSUMED_RESIDUE, self.device.total_bytes // 8)


def device_counts(spec: ModelSpec, facts: ModelFacts, available: int, *, on_cpu: bool = False) -> Iterator[int]:
    """The numbers of devices over which the model can be spread, the fewest first."""
    yield (spec.tensor_parallel_size or 1) if on_cpu else spec.fewest_gpus
    if not (spec.gpu_id or spec.tensor_parallel_size or facts.weights_bytes is None):
        heads, kv_heads, groups = facts.attention_heads, facts.kv_heads, spec.tensor_groups
        for ranks in range(2, available // groups + 1):
            if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0):
                yield ranks * groups


def needs_memory(spec: ModelSpec, facts: ModelFacts) -> bool:
    return bool(spec.memory_gib or spec.gpu_memory_utilization or facts.weights_bytes or spec.rules.needs_memory(spec))


def needs_device(spec: ModelSpec, facts: ModelFacts) -> bool:
    return bool(needs_memory(spec, facts) or spec.gpu_id or spec.exclusive or spec.tensor_parallel_size)
