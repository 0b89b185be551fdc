"""The limit on the rate of a host's copies."""

import asyncio
from collections.abc import Callable

PIECE_BYTES = 1 << 20
"""The event loop encrypts or decrypts this much at a time, in about a millisecond."""
_SHARE_WHILE_SERVING = 0.25
# Time lost to a late timer or a slow disk is made up for, up to this much.
_BURST_S = 0.05


class CopyPace:
    """All copies to and from the host share one."""

    def __init__(self, mb_per_s: Callable[[], float], is_serving: Callable[[], bool]) -> None:
        self._mb_per_s = mb_per_s
        self._is_serving = is_serving
        self._free_at = 0.0

    async def take(self, size: int) -> None:
        now = asyncio.get_running_loop().time()
        rate = self._mb_per_s() * 1e6 * (_SHARE_WHILE_SERVING if self._is_serving() else 1)
        self._free_at = max(self._free_at, now - _BURST_S) + size / rate
        await asyncio.sleep(max(self._free_at - now, 0))
