"""The shapes of well-known models, as their config.json files give them, and folders that pass for them."""

import json
from pathlib import Path

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192},
    "torch_dtype": "bfloat16",
}
LLAMA_8B_BYTES = 16_060_000_000
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "num_attention_heads": 64, "num_hidden_layers": 80}
LLAMA_70B_BYTES = 141_100_000_000
QWEN_SMALL = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
QWEN_SMALL_BYTES = 988_000_000
PUBLISHED = Path(__file__).parents[3] / "fixtures/model-configs"


def published(name):
    """The real config whose file name ends in `name`."""
    [path] = PUBLISHED.glob(f"*{name}.json")
    return json.loads(path.read_text())


def model_folder(path, config, weights_bytes):
    """The weights are a sparse file, which takes no room."""
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    with (path / "model.safetensors").open("wb") as weights:
        weights.truncate(weights_bytes)
    return str(path)
