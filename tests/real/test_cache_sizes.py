"""poold's cache against the one that real vLLM makes, for a shrunken model with each kind of layer."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from poold.domain.gpus import Device, DeviceKind
from poold.engines.vllm.sizing.facts import facts_of
from poold.sizing.cache import Cache
from poold.weights.files import ModelFiles
from tests.support.programs import vllm_python
from tests.support.real import NO_WORKER_PROCESS, ONE_THREAD
from tests.support.stand_ins.models.model_folders import published

CACHE_BYTES = 1 << 30
CONTEXT = 8192
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_attention_heads": 8,
    "intermediate_size_mlp": 128,
    "vocab_size": 512,
    "max_position_embeddings": CONTEXT,
    "dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def shrunk(name, architecture=None, layers=6, **changes):
    config = published(name)
    config = config.get("text_config", config) | SMALL | {"num_hidden_layers": layers} | changes
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    config |= {"architectures": [architecture]} if architecture else {}
    return {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}


def made_up(model_type, architecture, **fields):
    common = {"num_hidden_layers": 8, "num_key_value_heads": 2}
    return {"model_type": model_type, "architectures": [architecture]} | SMALL | common | fields


GEMMA_4 = {"enable_moe_block": False, "use_bidirectional_attention": None}
# Qwen3.5 itself needs torchvision, and its predecessor has the same layers.
AS_QWEN_3_NEXT = {
    "model_type": "qwen3_next",
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "rope_parameters": None,
    "mamba_ssm_dtype": None,
}
MODELS = {
    "full": shrunk("Qwen3-8B"),
    "windows": shrunk("gpt-oss-120b", num_local_experts=4),
    "windows by default": made_up("gemma3_text", "Gemma3ForCausalLM", sliding_window=512),
    "heads by layer": shrunk("gemma-4-26B-A4B", "Gemma4ForCausalLM", 12, **GEMMA_4),
    "shared layers": shrunk("gemma-4-26B-A4B", "Gemma4ForCausalLM", 18, num_kv_shared_layers=6, **GEMMA_4),
    "chunks": shrunk("Scout-17B-16E-Instruct", "Llama4ForCausalLM", 8, num_local_experts=2, attention_chunk_size=1024),
    "latent": shrunk("DeepSeek-V3", layers=3, num_key_value_heads=8),
    "mamba 2": shrunk("Nano-30B-A3B-BF16", layers=8, hybrid_override_pattern="M-M*M-M*", mamba_num_heads=16),
    "mamba 1": made_up(
        "jamba",
        "JambaForCausalLM",
        num_experts=1,
        attn_layer_period=4,
        attn_layer_offset=2,
        mamba_d_state=16,
        mamba_d_conv=4,
    ),
    "linear": shrunk("Qwen3.5-27B", "Qwen3NextForCausalLM", 8, **AS_QWEN_3_NEXT),
    "convolutions": made_up(
        "lfm2",
        "Lfm2ForCausalLM",
        conv_L_cache=3,
        conv_dim=256,
        block_dim=256,
        block_ff_dim=256,
        layer_types=["conv", "conv", "full_attention", "conv"] * 2,
    ),
}


def write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("shrunk")
    folders = {kind: write_config(root / str(at), config) for at, (kind, config) in enumerate(MODELS.items())}
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    env = os.environ | quiet | ONE_THREAD | NO_WORKER_PROCESS | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    probe = [vllm_python(), Path(__file__).with_name("cache_probe.py"), str(CACHE_BYTES), str(CONTEXT)]
    subprocess.run([*probe, *folders.values()], env=env, check=True)
    return {kind: (folder / "log").read_text() for kind, folder in folders.items()}


@pytest.mark.parametrize("kind", MODELS)
def test_the_cache_holds_as_many_tokens_as_poold_expects(logs, kind):
    facts = facts_of(ModelFiles(1, {"config.json": MODELS[kind]}), ())
    expected = Cache(facts.cache, Device(kind=DeviceKind.CPU), ranks=1).tokens_in(CACHE_BYTES, CONTEXT)

    logged = re.search(r"KV cache size: ([\d,]+) tokens", logs[kind])

    assert logged, logs[kind][-1500:]
    print(f"{kind}: vLLM {logged[1]}, poold {expected:,}")
    assert expected == pytest.approx(int(logged[1].replace(",", "")), rel=0.05)
