"""Works out from config.json what vLLM will need for a model."""

from collections.abc import Sequence
from typing import Any

from poold.domain.models.sizing import ModelFacts
from poold.engines.flags import value_of
from poold.engines.weights.files import ModelFiles

_DTYPE_BYTES = {"float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}
# What is left of 16-bit weights that are quantized while they load. Embeddings stay as they were.
_QUANTIZED_ON_LOAD = {"fp8": 0.6, "bitsandbytes": 0.4}
_ENCODERS = ("bert", "mpnet", "electra", "clip", "siglip")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
)
_LAYERS_WITHOUT_CACHE = ("linear", "mamba", "conv", "recurrent")


def facts_of(files: ModelFiles, args: Sequence[str]) -> ModelFacts:
    outer = _table(files.configs, "config.json")
    # A multimodal model keeps its language model's shape one level down.
    config = outer | _table(outer, "text_config") | _table(outer, "llm_config")
    on_load = value_of(args, "--quantization", "-q")
    stored_quantized = bool(config.get("quantization_config"))
    quantized = stored_quantized or on_load is not None
    heads = _count(config, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
    if not files.weights_bytes or not heads or value_of(args, "--cpu-offload-gb"):
        return ModelFacts(quantized=quantized)

    # By default vLLM computes in 16 bits, whatever the files hold.
    loaded_bytes = _DTYPE_BYTES.get(value_of(args, "--dtype") or "", 2)
    stored_bytes = _DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
    scale = 1 if stored_quantized else loaded_bytes / stored_bytes * _QUANTIZED_ON_LOAD.get(on_load or "", 1)
    cache_bytes = 1 if (value_of(args, "--kv-cache-dtype") or "").startswith("fp8") else loaded_bytes
    kv_heads, values_per_layer = _cache_shape(config, heads)
    return ModelFacts(
        weights_bytes=int(files.weights_bytes * scale),
        kv_bytes_per_token=_cached_layers(config) * values_per_layer * cache_bytes,
        context=_count(_table(files.configs, "sentence_bert_config.json"), "max_seq_length") or _context(config),
        attention_heads=heads,
        kv_heads=kv_heads,
        quantized=quantized,
        sees_images="vision_config" in outer,
    )


def _table(config: dict[str, Any], key: str) -> dict[str, Any]:
    table = config.get(key)
    return table if isinstance(table, dict) else {}


def _count(config: dict[str, Any], *keys: str) -> int:
    """The value of the first of `keys` that holds a plausible number. Each model family has its own key names."""
    return next((value for key in keys if type(value := config.get(key)) is int and 0 < value < 1 << 30), 0)


def _cache_shape(config: dict[str, Any], heads: int) -> tuple[int, int]:
    """The KV heads, and the values that one layer keeps for a token."""
    if latent := _count(config, "kv_lora_rank"):
        return 1, latent + _count(config, "qk_rope_head_dim")
    kv_heads = _count(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
    kv_heads = kv_heads or (1 if config.get("multi_query") else heads)
    head_size = _count(config, "head_dim") or _count(config, "hidden_size", "n_embd", "d_model") // heads
    return kv_heads, 2 * kv_heads * head_size


def _cached_layers(config: dict[str, Any]) -> int:
    """Sliding-window layers count in full, which errs towards too much memory."""
    if any(family in str(config.get("model_type")) for family in _ENCODERS):
        return 0
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and kinds:
        return sum(not any(word in str(kind) for word in _LAYERS_WITHOUT_CACHE) for kind in kinds)
    return _count(config, "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")


def _context(config: dict[str, Any]) -> int:
    # Multimodal configs leave out what equals their family's default, which is long.
    context = _count(config, *_CONTEXT_KEYS) or (131_072 if "text_config" in config else 2048)
    rope = _table(config, "rope_scaling") or _table(config, "rope_parameters")
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    stretched = kind in ("linear", "dynamic") and "gemma3" not in str(config.get("model_type"))
    return int(context * factor) if stretched and isinstance(factor, int | float) and 1 <= factor <= 4096 else context
