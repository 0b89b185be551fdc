"""The real models that tests use, set up to be quick on a small CPU."""

import json
import random
import struct

from huggingface_hub import hf_hub_download

CHAT = "smollm2"
ADAPTER = "smollm2-tuned"
EMBED = "minilm"
START_TIMEOUT_S = 600
KV_CACHE_BYTES = 200_000_000
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# The model then runs inside the engine's core, as on one GPU. That saves a third of a start.
NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


TOOL_PROMPT = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}"""


def real_spec(source, *args, **fields):
    quick = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(KV_CACHE_BYTES)]
    where = {"model_path" if source.startswith("/") else "model_name": source}
    return where | {"args": [*quick, *args], "env": ONE_THREAD | NO_WORKER_PROCESS, **fields}


def write_tool_model(folder):
    """The chat model, with a template that offers tools in the format of Hermes and Qwen."""
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    for name in files:
        (folder / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(TOOL_PROMPT + template)
    return str(folder)


def write_thinking_model(folder):
    """The chat model, whose word " is" has become `</think>`. So it thinks "The capital of France" and says "Paris"."""
    write_tool_model(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, marks = tokenizer["model"], {"Ġis": "</think>", "Ġwas": "<think>"}
    model["vocab"] = {marks.get(word, word): number for word, number in model["vocab"].items()}
    model["merges"] = [
        each for each in model["merges"] if marks.keys().isdisjoint({*each.split(), each.replace(" ", "")})
    ]
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def write_adapter(folder, rank=8, width=576, layers=30, seed=0):
    """A LoRA adapter of random weights for the chat model, strong enough to change what it says."""
    draw = random.Random(seed).gauss
    folder.mkdir(exist_ok=True)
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
