"""What engines have really used on this host's devices, kept so that plans and later starts need not guess."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
from attrs import evolve, field, frozen

from poold.domain.models.facts import Measurement, ModelFacts
from poold.engines.base import MemoryUse
from poold.models.spec import ModelSpec
from poold.sizing.sizer import Sizer
from poold.store.files import StateFiles
from poold.util.units import GIB

_MOST_MODELS = 2000
_MOST_SETTINGS = 8
# The log gives sizes to a hundredth of a GiB, which says little about a small cache.
_SMALLEST_TELLING_CACHE = GIB // 2
_PLAUSIBLE_SCALES = (0.05, 20)


@frozen
class _Stored:
    models: dict[str, tuple[Measurement, ...]] = field(factory=dict)
    """The newest come last."""


class Measurements:
    def __init__(self) -> None:
        self._models: dict[str, tuple[Measurement, ...]] = {}
        self._file: tuple[StateFiles, Path] | None = None

    async def open(self, files: StateFiles, path: Path) -> None:
        """Read the figures from this file, and write them to it from now on."""
        self._models = (await files.read_or_set_aside(path, _Stored) or _Stored()).models
        self._file = files, path

    def add_to(self, facts: ModelFacts, spec: ModelSpec, earlier: ModelFacts | None = None) -> ModelFacts:
        """The facts with this host's measurements, and then those of other hosts that came with `earlier`."""
        own = self._models.get(_key(spec, facts), ())
        others = earlier.measured if earlier and earlier.weights_bytes == facts.weights_bytes else ()
        settings = {each.setting for each in own}
        found = (*own, *(each for each in others if each.setting not in settings))
        return evolve(facts, measured=tuple(each for each in found if each.engine_version == facts.engine_version))

    async def keep(self, spec: ModelSpec, facts: ModelFacts, new: Measurement) -> None:
        key = _key(spec, facts)
        earlier = self._models.get(key, ())
        if new in earlier or facts.weights_bytes is None:
            return
        self._models.pop(key, None)
        self._models[key] = (*(each for each in earlier if each.setting != new.setting), new)[-_MOST_SETTINGS:]
        self._models = dict(list(self._models.items())[-_MOST_MODELS:])
        if self._file:
            files, path = self._file
            # On a full disk, the figures still hold until poold restarts.
            with suppress(OSError):
                await files.write(path, _Stored(self._models), durable=False)


def measure(use: MemoryUse, sizer: Sizer, share: int) -> Measurement:
    """The sizer's measurement, updated by what an engine with this share has said."""
    found = evolve(
        sizer.measured, weights_bytes=use.weights or sizer.measured.weights_bytes, slots=sizer.measured.slots or 1
    )
    if use.left_for_cache is not None and not sizer.facts.cache_bytes:
        overhead = max(share - (use.weights or sizer.weights) - use.left_for_cache, 0)
        # A start that ran short may not have got as far as its CUDA graphs.
        env_hash = None if use.ran_short else sizer.spec.env_hash()
        found = evolve(found, overhead_bytes=overhead, env_hash=env_hash, slots=sizer.spec.slots)
    if not (use.tokens and use.context):
        return found
    size, estimate = use.size_of_tokens or sizer.facts.cache_bytes or 0, sizer.cache.bytes_for(use.tokens, use.context)
    if estimate and (size >= _SMALLEST_TELLING_CACHE or size == sizer.facts.cache_bytes):
        scale = (sizer.measured.cache_scale or 1) * size / estimate
        if _PLAUSIBLE_SCALES[0] < scale < _PLAUSIBLE_SCALES[1]:
            found = evolve(found, cache_scale=round(scale, 3))
    return found if use.ran_short else evolve(found, cache_tokens=use.tokens)


def _key(spec: ModelSpec, facts: ModelFacts) -> str:
    """The alias and the share do not change what a model needs, but its files and flags do."""
    flags = spec.args, bool(spec.loras), spec.max_model_len
    model = spec.source, spec.engine, spec.fake, flags, facts.weights_bytes
    return hashlib.sha256(msgspec.json.encode(model)).hexdigest()[:16]
