"""Reads a model's config.json, in which each family has its own key names, and any value may be nonsense."""

from typing import Any

Table = dict[str, Any]

# The keys under which a multimodal model keeps its language model, possibly several levels down.
_LANGUAGE_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder_config")
_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
# A config leaves out the values that equal the defaults of its class in Transformers.
_LIBRARY_DEFAULTS: dict[str, Table] = {
    "llama": _LLAMA | {"max_position_embeddings": 2048},
    "mistral": _LLAMA | {"num_key_value_heads": 8, "max_position_embeddings": 131_072},
    "gemma2": {"head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": {
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_hidden_layers": 26,
        "head_dim": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131_072,
    },
    "llama4_text": {"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen3_next": {"full_attention_interval": 4},
}


def language_model(outer: Table) -> Table:
    config = outer
    for key in _LANGUAGE_MODEL_KEYS:
        config = config | table(config, key)
    return _LIBRARY_DEFAULTS.get(str(config.get("model_type")), {}) | config


def table(config: Table, key: str) -> Table:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def listed(config: Table, *keys: str) -> list[Any]:
    return next((value for key in keys if isinstance(value := config.get(key), list) and value), [])


def count(config: Table, *keys: str) -> int:
    """The value of the first of `keys` that holds a plausible number, or 0."""
    return next((value for key in keys if type(value := config.get(key)) is int and 0 < value < 1 << 30), 0)


def attention_heads(config: Table) -> int:
    return count(config, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")


def hidden_size(config: Table) -> int:
    return count(config, "hidden_size", "n_embd", "d_model")


def layer_count(config: Table) -> int:
    return count(config, "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
