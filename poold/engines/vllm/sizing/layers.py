"""Works out what each layer of a model keeps in vLLM's cache."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from attrs import define, evolve, field

from poold.domain.models.facts import Layers
from poold.engines.vllm.sizing.model_config import (
    Table,
    attention_heads,
    count,
    hidden_size,
    layer_count,
    listed,
    table,
)

_MOST_LAYERS = 1024
_GROUP_KEYS = ("n_groups", "mamba_n_groups", "mamba_ngroups")
_LARGEST_SIZE = 1 << 32
# An indexer keeps its key in 8 bits, with a scale of 4 bytes.
_INDEX_SCALE_BYTES = 4
# DeepSeek's 8-bit formats for one token of one layer, with their scales and a rotary part of 16 bits.
_SPARSE_LATENT_BYTES = 656
_COMPRESSED_LATENT_BYTES = 584


class Kind(Enum):
    FULL = auto()
    WINDOW = auto()
    STATE = auto()
    FULL_AND_STATE = auto()
    NO_CACHE = auto()


_KINDS = {
    name: kind
    for kind, names in {
        Kind.FULL: "* attention full_attention global_attention global deepseek_sparse_attention",
        Kind.WINDOW: "sliding_attention chunked_attention local_attention local",
        Kind.STATE: "M mamba mamba2 linear_attention conv",
        Kind.FULL_AND_STATE: "hybrid",
        Kind.NO_CACHE: "- E mlp moe",
    }.items()
    for name in names.split()
}


@define
class LayerReader:
    """Follows a config's fields and not its name, so that a new family with known kinds of layer is sized too."""

    config: Table
    value_bytes: int
    cache_bytes: int
    state_dtype: str | None = None
    """Overrides the config's type for Mamba's and linear layers' states."""
    doubts: list[str] = field(factory=list)

    def read(self, extra_layers: int = 0) -> tuple[Layers, ...]:
        """`extra_layers` are full-attention layers that predict further tokens."""
        kinds = self._kinds()
        # The last layers may read the cache of earlier ones.
        kinds = kinds[: len(kinds) - count(self.config, "num_kv_shared_layers")] + [Kind.FULL] * extra_layers
        found = Counter(layer for at, kind in enumerate(kinds) for layer in self._layers(at, kind))
        return tuple(evolve(layer, count=number) for layer, number in found.items())

    @property
    def is_compressed(self) -> bool:
        return bool(listed(self.config, "compress_ratios"))

    def _kinds(self) -> list[Kind]:
        pattern = self.config.get("hybrid_override_pattern")
        names = listed(self.config, "layer_types", "layers_block_type") or (pattern if isinstance(pattern, str) else "")
        if not names or self.is_compressed:
            return [self._kind_by_rule(at) for at in range(min(layer_count(self.config), _MOST_LAYERS))]
        names = [str(name) for name in names[:_MOST_LAYERS]]
        if unknown := sorted(set(names) - _KINDS.keys()):
            self.doubts.append(f"layers of the unknown kind {unknown[0][:40]!r} are counted as full attention")
        return [_KINDS.get(name, Kind.FULL) for name in names]

    def _kind_by_rule(self, at: int) -> Kind:
        config = self.config

        def full_or(other: Kind, is_full: object) -> Kind:
            return Kind.FULL if is_full else other

        if full := listed(table(config, "linear_attn_config"), "full_attn_layers"):
            return full_or(Kind.STATE, at + 1 in full)
        if full := listed(config, "attn_layer_indices", "full_attn_idxs"):
            return full_or(Kind.STATE, at in full)
        if period := count(config, "attn_layer_period"):
            return full_or(Kind.STATE, at % period == count(config, "attn_layer_offset"))
        if period := count(config, "full_attention_interval"):
            return full_or(Kind.STATE, (at + 1) % period == 0)
        if count(config, "mamba_d_state", "state_size"):
            return Kind.FULL_AND_STATE if attention_heads(config) else Kind.STATE
        if period := count(config, "sliding_window_pattern", "_sliding_window_pattern", "no_rope_layer_interval"):
            return full_or(Kind.WINDOW, (at + 1) % period == 0)
        if "use_sliding_window" in config or "max_window_layers" in config:
            return full_or(Kind.WINDOW, not config.get("use_sliding_window") or at < count(config, "max_window_layers"))
        return Kind.WINDOW

    def _layers(self, at: int, kind: Kind) -> Iterator[Layers]:
        if self.is_compressed:
            yield from self._compressed(at)
            return
        if kind in (Kind.STATE, Kind.FULL_AND_STATE):
            # Mamba 2 and Kimi's layers also save a state in the middle of a prompt.
            saves_midway = count(self.config, *_GROUP_KEYS) or "linear_attn_config" in self.config
            yield Layers(state_bytes=min(self._state_bytes(), _LARGEST_SIZE), checkpoints=2 if saves_midway else 1)
        if kind in (Kind.STATE, Kind.NO_CACHE):
            return
        block = _entry(listed(self.config, "block_configs"), at)
        own = table(block, "attention") if isinstance(block, dict) else {}
        if own.get("no_op") or own.get("replace_with_linear"):
            return
        heads, size = self._attention(kind, own)
        window = count(self.config, "sliding_window", "attention_chunk_size") if kind is Kind.WINDOW else 0
        layer = Layers(token_bytes=min(size + self._index_bytes(at), _LARGEST_SIZE), kv_heads=heads)
        yield evolve(layer, window=window or None)
        if self.config.get("is_encoder_decoder") and (encoded := count(self.config, "max_source_positions")):
            yield evolve(layer, fixed_tokens=encoded)

    def _attention(self, kind: Kind, own: Table) -> tuple[int, int]:
        """The KV heads of one layer, and its bytes for a token."""
        config, heads = self.config, attention_heads(self.config)
        if latent := count(config, "kv_lora_rank"):
            if self.cache_bytes == 1 and count(config, "index_head_dim"):
                return 1, _SPARSE_LATENT_BYTES
            return 1, (latent + count(config, "qk_rope_head_dim")) * self.cache_bytes
        prefix = "swa" if kind is Kind.WINDOW else "global"
        kv_heads = count(config, f"num_{prefix}_key_value_heads", f"{prefix}_num_key_value_heads")
        if group := count(own, "n_heads_in_group"):
            kv_heads = heads // group
        kv_heads = kv_heads or count(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            kv_heads = 1
        kv_heads = kv_heads or heads
        key = count(config, f"{prefix}_head_dim", "head_dim", "attention_head_dim", "kv_channels")
        key = key or hidden_size(config) // max(heads, 1)
        return kv_heads, kv_heads * (key + (count(config, "v_head_dim") or key)) * self.cache_bytes

    def _index_bytes(self, at: int) -> int:
        """A layer with sparse attention also keeps a key by which it picks the tokens to attend to."""
        sparse = table(self.config, "sparse_attention_config")
        if _entry(listed(sparse, "sparse_attention_freq"), at):
            return count(sparse, "sparse_index_dim") * self.value_bytes
        size = count(self.config, "index_head_dim")
        return size + _INDEX_SCALE_BYTES if size and _entry(listed(self.config, "indexer_types"), at) != "shared" else 0

    def _compressed(self, at: int) -> Iterator[Layers]:
        """Such a layer keeps a window of tokens, and one entry for every `ratio` tokens of the whole context."""
        config, ratio = self.config, _entry(listed(self.config, "compress_ratios"), at)
        yield Layers(token_bytes=_COMPRESSED_LATENT_BYTES, kv_heads=1, window=count(config, "sliding_window") or None)
        if type(ratio) is int and 1 < ratio < _MOST_LAYERS:
            # Only the finest compression is indexed, and its spans overlap.
            index, spans = (count(config, "index_head_dim"), 2) if ratio == 4 else (0, 1)
            entry = _COMPRESSED_LATENT_BYTES + (index and index + _INDEX_SCALE_BYTES)
            yield Layers(token_bytes=entry // ratio + 1, kv_heads=1)
            # The tokens that are not compressed yet are kept with their scores, in 32 bits.
            pending = 2 * spans * (count(config, "head_dim") + index) * 4
            yield Layers(token_bytes=pending, kv_heads=1, window=spans * ratio)

    def _state_bytes(self) -> int:
        config = self.config
        inputs, kernel, state = self._state_shape()
        dtype = self.state_dtype or config.get("mamba_ssm_cache_dtype") or config.get("mamba_ssm_dtype")
        is_wide = dtype == "float32" or "linear_attn_config" in config
        if size := inputs * max(kernel - 1, 0) * self.value_bytes + state * (4 if is_wide else self.value_bytes):
            return size
        self.doubts.append("the states of its linear layers are of an unknown shape, and are counted generously")
        return max(hidden_size(config), 1) * 256 * 4

    def _state_shape(self) -> tuple[int, int, int]:
        """The width and the length of the layer's convolution, and the values in its recurrent state."""
        config = self.config
        if delta := table(config, "linear_attn_config"):
            heads, size = count(delta, "num_heads"), count(delta, "head_dim")
            return 3 * heads * size, count(delta, "short_conv_kernel_size"), heads * size * size
        if key := count(config, "linear_key_head_dim"):
            keys = count(config, "linear_num_key_heads") * key
            values = count(config, "linear_num_value_heads") * count(config, "linear_value_head_dim")
            return 2 * keys + values, count(config, "linear_conv_kernel_dim"), values * key
        if kernel := count(config, "conv_L_cache"):
            return hidden_size(config), kernel, 0
        size = count(config, "ssm_state_size", "mamba_d_state", "state_size")
        inner = count(config, "mamba_num_heads", "mamba_n_heads") * count(config, "mamba_head_dim", "mamba_d_head")
        inner = inner or (count(config, "mamba_expand", "expand") or 2) * hidden_size(config)
        groups = count(config, *_GROUP_KEYS)
        return inner + 2 * groups * size, count(config, "conv_kernel", "mamba_d_conv"), inner * size


def _entry(values: Sequence[object], at: int) -> object:
    return values[at] if at < len(values) else None
