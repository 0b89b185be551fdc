"""The size of a KV cache, from the layers that use it. The arithmetic is that of vLLM's paged cache."""

from bisect import bisect_right
from functools import cached_property
from math import ceil

from attrs import frozen

from poold.domain.gpus import Device, DeviceKind
from poold.domain.models.facts import CacheShape, Layers
from poold.util.units import GIB


@frozen(slots=False)
class Cache:
    """The part of a cache that one of `ranks` devices holds."""

    shape: CacheShape
    device: Device
    ranks: int
    scale: float = 1
    """Every size is multiplied by this, as for one stage of a pipeline, or to match a measurement."""

    @cached_property
    def token_bytes(self) -> int:
        """What a further token costs once the windows are full."""
        return int(self.scale * sum(each.count * self._token_bytes(each) for each in self.shape.layers if each.grows))

    @cached_property
    def is_plain(self) -> bool:
        return all(each.grows for each in self.shape.layers)

    @cached_property
    def has_states(self) -> bool:
        return any(each.state_bytes for each in self.shape.layers)

    def request_bytes(self, context: int) -> int:
        """What a request of this length reserves."""
        if self.is_plain:
            return self.token_bytes * context
        return int(self.scale * sum(self._bytes_of(each, context) for each in self.shape.layers))

    def bytes_for(self, tokens: int, context: int) -> int:
        """As vLLM does, this counts tokens as so many requests of full length."""
        return self.request_bytes(context) * tokens // max(context, 1)

    def tokens_in(self, size: int, context: int) -> int:
        return size * context // max(self.request_bytes(context), 1)

    def longest_context(self, size: int, at_most: int) -> int:
        return bisect_right(range(1, at_most + 1), size, key=self.request_bytes)

    def _token_bytes(self, layers: Layers) -> int:
        return layers.token_bytes // min(self.ranks, layers.kv_heads or self.ranks)

    def _bytes_of(self, layers: Layers, context: int) -> int:
        token_bytes = self._token_bytes(layers)
        page = token_bytes * self._block_tokens if self.shape.packed else self._page_bytes
        if layers.state_bytes:
            pages = 1 + self.shape.speculative_tokens + (layers.checkpoints if self.shape.caches_prefixes else 0)
        else:
            divides = token_bytes and page % (token_bytes * self._block_tokens) == 0
            block = page // token_bytes if divides else self._block_tokens
            if layers.window:
                # A window need not begin at the start of a block.
                pages = ceil(min(layers.window - 1 + self._tokens_in_flight, context) / block) + 1
            else:
                pages = ceil((layers.fixed_tokens or context) / block)
        return self._padded_count(layers) * pages * page

    def _padded_count(self, layers: Layers) -> int:
        """vLLM cuts the layers into groups of one size and one kind, and fills up the last group of each kind."""
        if self.shape.packed:
            return layers.count
        counts = [each.count for each in self.shape.layers]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        return ceil(layers.count / group) * group

    @cached_property
    def _page_bytes(self) -> int:
        """All layers have pages of one size, which must hold a block of tokens or a state."""
        block = self._block_tokens * max(map(self._token_bytes, self.shape.layers))
        state = max(each.state_bytes for each in self.shape.layers) // self.ranks
        return max(ceil(state / block), 1) * block if block else state

    @cached_property
    def _block_tokens(self) -> int:
        return self.shape.block_tokens or (128 if self.device.kind is DeviceKind.CPU else 16)

    @cached_property
    def _tokens_in_flight(self) -> int:
        if self.device.kind is DeviceKind.CPU:
            return self.shape.batch_tokens or 2048
        size = 0 if "A100" in self.device.name or "GB10" in self.device.name else self.device.total_bytes
        default = 16_384 if size >= 160 * GIB else 8192 if size >= 70 * GIB else 2048
        # On a GPU, the next step is scheduled while the last one runs.
        return 2 * (self.shape.batch_tokens or default)
