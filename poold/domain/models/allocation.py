"""The memory that an instance is given."""

from attrs import frozen

from poold.domain.gpus import GpuSet


@frozen(kw_only=True)
class Allocation:
    """An instance's devices, and its share of each. An instance that needs no memory has no devices."""

    devices: tuple[int, ...] = ()
    fraction: float = 0
    max_model_len: int | None = None
    """Set if the user chose the context, if it was lowered to fit, or if it fixes the size of the cache."""
    max_requests: int | None = None
    """Set if each running request needs a state of its own in the cache."""
    cache_bytes: int | None = None
    """The size of the cache on each device, if poold knows it. The engine then need not measure the free memory."""
    sums: str = "needs no GPU"

    @property
    def gpus(self) -> GpuSet:
        return GpuSet(index for index in self.devices if index >= 0)
