"""Reads from vLLM's log how much memory a start really took."""

import re

from poold.engines.base import MemoryUse
from poold.util.units import GIB

_NUMBER = r"(-?\d{1,9}(?:\.\d+)?)"
_WEIGHTS = re.compile(rf"Model loading took {_NUMBER} ?Gi?B")
_LEFT_FOR_CACHE = re.compile(rf"(?:Available KV cache memory: |Auto set \(){_NUMBER}")
_TOKENS = re.compile(r"KV cache size: (\d[\d,]{0,20}) tokens")
_CONTEXT = re.compile(r"Maximum concurrency for (\d[\d,]{0,20}) tokens")
_TOO_SMALL = re.compile(rf"max seq len \((\d+)\), \({_NUMBER} GiB KV cache is needed.*?\({_NUMBER} GiB\)", re.DOTALL)
_NO_ROOM = "No available memory for the cache"


def memory_use(log: str) -> MemoryUse:
    """With several GPUs, the figures are those of the fullest."""
    weights = max(map(_bytes, _WEIGHTS.findall(log)), default=None)
    left = min(map(_bytes, _LEFT_FOR_CACHE.findall(log)), default=None)
    if too_small := _TOO_SMALL.search(log):
        context = int(too_small[1])
        left = _bytes(too_small[3]) if left is None else left
        return MemoryUse(weights, left, context, context, _bytes(too_small[2]), ran_short=True)
    if _NO_ROOM in log:
        # Without a figure, the shortfall is unknown, and a guess still makes the next share larger.
        return MemoryUse(weights, -GIB if left is None else left, ran_short=True)
    return MemoryUse(weights, left, _last(_TOKENS, log), _last(_CONTEXT, log), left)


def _bytes(gib: str) -> int:
    return int(float(gib) * GIB)


def _last(pattern: re.Pattern[str], log: str) -> int | None:
    found = pattern.findall(log)
    return int(found[-1].replace(",", "")) if found else None
