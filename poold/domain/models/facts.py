"""What is known about a model: from its files, and from its earlier starts."""

from typing import Any

from attrs import field, frozen

from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.gpus import HOST_RAM_NAME, Device
from poold.domain.models.profile import WeightsKind


@frozen(kw_only=True)
class Layers:
    """A number of equal layers. Sizes are those of one layer, over all GPUs."""

    count: int = 1
    token_bytes: int = 0
    kv_heads: int = 0
    """With more GPUs than KV heads, the cache is copied instead of divided. 0 divides among any number."""
    window: int | None = None
    """A sliding-window layer keeps only this many tokens."""
    fixed_tokens: int | None = None
    """A cross-attention layer keeps the encoder's tokens, whatever the context."""
    state_bytes: int = 0
    """A Mamba or linear layer keeps one state for a request, and nothing for a token."""
    checkpoints: int = 0
    """The further states that such a layer keeps for the prefix cache."""

    @property
    def grows(self) -> bool:
        return not (self.window or self.fixed_tokens or self.state_bytes)


@frozen(kw_only=True)
class CacheShape:
    layers: tuple[Layers, ...] = ()
    block_tokens: int | None = None
    batch_tokens: int | None = None
    """The most tokens in one step. This and `block_tokens` default by the device."""
    caches_prefixes: bool = True
    speculative_tokens: int = 0
    packed: bool = False
    """The engine gives each kind of layer pages of its own size, so nothing is padded."""


@frozen(kw_only=True)
class Measurement:
    """What an engine really used on each of its devices. A figure that it did not reveal is None."""

    device_name: str
    devices: int = 1
    engine_version: str | None = None
    weights_bytes: int | None = None
    overhead_bytes: int | None = None
    env_hash: str | None = None
    slots: int | None = field(default=None, metadata=OMIT_IF_EMPTY)
    """The overhead was measured with this `env` and this capacity. With others, it is only an estimate."""
    cache_scale: float | None = None
    """The real size of a token in the cache, divided by the estimate."""
    cache_tokens: int | None = None
    residue_bytes: int | None = None

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        """Stored figures without `slots` come from an engine's first estimate on a GPU, which omits its CUDA graphs."""
        if fields.get("slots") or fields.get("device_name") == HOST_RAM_NAME:
            return fields
        return {name: value for name, value in fields.items() if name not in ("overhead_bytes", "cache_scale")}

    @property
    def setting(self) -> tuple[str, int, str | None]:
        """The figures hold only where these are the same."""
        return self.device_name, self.devices, self.engine_version


@frozen(kw_only=True)
class ModelFacts:
    """What a model's files say about the memory that it needs. Without weights there is no estimate."""

    weights_bytes: int | None = None
    kv_bytes_per_token: int = 0
    """Of the layers that keep every token."""
    cache: CacheShape | None = None
    """Without it, all layers are taken to be of that kind."""
    doubt: str | None = None
    """What could not be understood, and how it was counted. With no cache at all, the model gets most of a GPU."""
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
    offloaded_bytes: int = 0
    """The weights that each device leaves in host RAM."""
    cache_bytes: int | None = None
    """The size of the cache on each device, if the engine's flags fix it."""

    engine_version: str | None = None
    """That of the engine which would run the model, where it is known before a start."""
    measured: tuple[Measurement, ...] = ()
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    """The parsers that poold gives the engine. Those in the spec's `args` are not named here."""
    needs_tool_parser: bool = False
    """Without a parser, the engine cannot be made to call a tool."""
    task: str = "chat"
    """One of the capabilities, as far as the files show it."""
    kind: WeightsKind | None = field(default=None, metadata=OMIT_IF_EMPTY)
    thinks: bool = False
    template_has_tools: bool = False
    advice: tuple[str, ...] = ()
    """Sentences for the model's owner."""

    commit: str | None = None
    """That of a Hub model."""
    missing_bytes: int = 0
    """What this host would still have to download."""
    adapter_rank: int = 0
    """The highest rank that the engine must be started for. It is 0 for a model without adapters."""
    bad_adapters: dict[str, str] = field(factory=dict, hash=False)
    """By name, each with a sentence that says why the engine cannot use it."""

    def measured_on(self, device: Device, count: int) -> Measurement:
        nothing = Measurement(device_name=device.name, devices=count, engine_version=self.engine_version)
        return next((each for each in self.measured if each.setting == nothing.setting), nothing)
