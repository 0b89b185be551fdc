"""The real models that tests use, set up to be quick on a small CPU."""

import json
import random
import struct

CHAT = "smollm2"
ADAPTER = "smollm2-tuned"
EMBED = "minilm"
START_TIMEOUT_S = 600
KV_CACHE_BYTES = 200_000_000
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# The model then runs inside the engine's core, as on one GPU. That saves a third of a start.
NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def real_spec(model_name, *args, **fields):
    quick = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(KV_CACHE_BYTES)]
    return {"model_name": model_name, "args": [*quick, *args], "env": ONE_THREAD | NO_WORKER_PROCESS, **fields}


def write_adapter(folder, rank=8, width=576, layers=30):
    """A LoRA adapter of random weights for the chat model, strong enough to change what it says."""
    draw = random.Random(0).gauss
    header, weights = {}, bytearray()
    for layer in range(layers):
        for matrix, shape in (("A", [rank, width]), ("B", [width, rank])):
            start = len(weights)
            weights += struct.pack(f"<{rank * width}f", *(draw(0, 0.1) for _ in range(rank * width)))
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{matrix}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(weights)]}
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + weights)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
