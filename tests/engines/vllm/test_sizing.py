"""Plans for real models, from their published configs."""

import asyncio
import json

import pytest
from attrs import evolve

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.domain.models.facts import ModelFacts
from poold.engines.flags import value_of
from poold.engines.llamacpp.facts import facts_of as gguf_facts
from poold.engines.vllm.config import VllmConfig
from poold.engines.vllm.engine import Vllm
from poold.engines.vllm.sizing.facts import facts_of
from poold.models.spec import ModelSpec
from poold.util.units import GIB
from poold.weights.files import ModelFiles
from tests.sizing.test_fitting import KIB, LLAMA_8B, LLAMA_70B, allocate, facts, spec_of
from tests.support.stand_ins.models import model_folders as known
from tests.support.stand_ins.models.model_folders import PUBLISHED, published

H100 = 79


def real(name, weights_gib, *args):
    return facts(published(name), int(weights_gib * GIB), *args)


def tokens_of(allocation):
    return int(allocation.sums.partition("KV cache (")[2].split()[0].replace(",", ""))


@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("*.json")), ids=lambda path: path.stem)
def test_every_published_config_is_understood(path):
    model = facts(json.loads(path.read_text()), 30 * GIB)
    assert (model.doubt, model.kv_bytes_per_token > 0) == (None, True)
    assert tokens_of(allocate(model, [H100] * 8)) >= 32_768


def test_two_8b_models_stay_awake_together_with_their_whole_context():
    allocation = allocate(LLAMA_8B, [H100])
    assert (allocation.fraction < 0.47, allocation.max_model_len) == (True, None)


def test_a_small_model_stays_under_half_of_a_small_card():
    allocation = allocate(real("Qwen3-0.6B", 1.4), [24])
    assert (0.35 < allocation.fraction < 0.5, allocation.max_model_len) == (True, None)


def test_a_short_context_still_gets_a_cache_for_many_requests():
    assert 128_000 < tokens_of(allocate(real("Qwen3-8B", 15.3), [H100], max_model_len=4096)) < 140_000
    assert tokens_of(allocate(LLAMA_70B, [H100] * 4, tensor_parallel_size=4, max_model_len=2048)) > 30_000


def test_an_exclusive_model_takes_its_whole_gpu():
    assert allocate(real("Qwen3-0.6B", 1.4), [H100], exclusive=True).fraction * H100 == pytest.approx(78, abs=0.01)


def test_kv_cache_tokens_overrides_the_default():
    assert tokens_of(allocate(LLAMA_8B, [H100], kv_cache_tokens=400_000)) == pytest.approx(405_000, abs=8000)
    assert allocate(LLAMA_8B, [H100], kv_cache_tokens=16_384).max_model_len == 16_384
    with pytest.raises(PoolError, match=r"needs 139\.3 GiB"):
        allocate(LLAMA_8B, [H100], kv_cache_tokens=1_000_000)


@pytest.mark.parametrize("other", [{"memory_gib": 20}, {"max_model_len": 9000}, {"model_path": "/m.gguf"}])
def test_kv_cache_tokens_is_refused_where_it_could_not_hold(other):
    with pytest.raises(PoolError, match="kv_cache_tokens"):
        spec_of(kv_cache_tokens=8192, **other)


@pytest.mark.parametrize(
    ("name", "weights_gib", "kib_a_token"),
    [("gemma-4-26B-A4B", 48.1, 20), ("gpt-oss-120b", 60.8, 36), ("Nano-30B-A3B-BF16", 58.8, 6)],
)
def test_only_the_layers_that_keep_every_token_grow_with_the_context(name, weights_gib, kib_a_token):
    model = real(name, weights_gib)
    allocation = allocate(model, [H100] * 8)
    assert (model.kv_bytes_per_token / KIB, allocation.devices, allocation.max_model_len) == (kib_a_token, (0,), None)


@pytest.mark.parametrize(
    ("name", "bytes_a_token"),
    [
        ("Super-49B-v1", 49 * 8 * 128 * 2 * 2),
        ("Ultra-550B-A55B-BF16", 12 * 2 * 128 * 2 * 2),
        ("Kimi-K3", 24 * 576 * 2),
        ("DeepSeek-V3.2", 61 * (576 * 2 + 132)),
        ("GLM-5.2", 78 * 576 * 2 + 21 * 132),
        ("MiniMax-M3", 60 * 4 * 128 * 2 * 2 + 57 * 128 * 2),
    ],
)
def test_missing_linear_and_indexed_layers(name, bytes_a_token):
    assert real(name, 30).kv_bytes_per_token == bytes_a_token


def test_a_model_whose_heads_differ_by_layer_takes_two_gpus():
    assert allocate(real("Super-49B-v1", 93), [H100] * 8).devices == (0, 1)


GEMMA_3 = {"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48, "sliding_window": 1024}


@pytest.mark.parametrize(
    ("config", "understood"),
    [
        ({"thinker_config": {"text_config": known.LLAMA_8B}}, True),
        ({"model_type": "gemma3", "text_config": GEMMA_3}, True),
        ({"model_type": "novel", "depth": 40}, False),
    ],
)
def test_weights_always_count(config, understood):
    allocation = allocate(facts(config, 30 * GIB), [24, 24])
    assert (allocation.devices, "does not understand" in allocation.sums) == ((0, 1), not understood)


def test_an_unknown_kind_of_layer_counts_in_full_and_the_plan_says_so():
    model = facts(known.LLAMA_8B | {"layer_types": ["novel_attention"] * 32})
    assert model.kv_bytes_per_token == 128 * KIB
    assert "unknown kind 'novel_attention'" in allocate(model, [H100]).sums


def test_offloaded_weights_and_a_fixed_cache_are_counted():
    offloaded = facts(known.LLAMA_70B, 132 * GIB, "--cpu-offload-gb", "30")
    assert ": 36.0 GiB of weights" in allocate(offloaded, [H100] * 2).sums
    fixed = allocate(facts(known.LLAMA_8B, 15 * GIB, "--kv-cache-memory-bytes", "40G"), [H100])
    assert "40.0 GiB of KV cache" in fixed.sums and 57 < fixed.fraction * H100 < 59
    assert allocate(facts(known.LLAMA_8B, 15 * GIB, "--kv-cache-memory-bytes=1G"), [H100]).max_model_len == 8192


def test_a_draft_model_and_adapter_slots_are_counted():
    target, draft = (
        ModelFiles(15 * GIB, {"config.json": known.LLAMA_8B}),
        ModelFiles(GIB, {"config.json": known.QWEN_SMALL}),
    )
    both = facts_of(target, (), draft)
    assert (both.weights_bytes, both.kv_bytes_per_token) == (16 * GIB, (128 + 12) * KIB)
    adapted = facts_of(target, ["--enable-lora", "--max-loras", "8", "--max-lora-rank", "64"])
    assert 2.5 * GIB < adapted.weights_bytes - 15 * GIB < 3.5 * GIB


def sequences_for(model, **fields):
    """What poold gives as --max-num-seqs."""
    spec = spec_of(**fields)
    flags = Vllm(VllmConfig(), {}).flags_for(spec, model, allocate(model, [H100], **fields), {}, 0)
    return value_of(asyncio.run(flags), "--max-num-seqs")


def test_a_hybrid_model_is_told_how_many_requests_its_cache_holds():
    hybrid = real("Qwen3.5-27B", 51.7)
    assert 16 < int(sequences_for(hybrid)) < 256
    assert sequences_for(hybrid, args=["--max-num-seqs", "7"]) is None


@pytest.mark.parametrize(
    ("task", "fields", "told"),
    [
        ("chat", {}, "256"),
        ("chat", {"capacity": 8}, "8"),
        ("chat", {"capacity": 100_000}, "1024"),
        ("chat", {"args": ["--max-num-batched-tokens=128"]}, "128"),
        ("chat", {"args": ["--max_num_seq=7"]}, None),
        ("embeddings", {"capacity": 8}, "256"),
    ],
)
def test_vllm_keeps_buffers_for_as_many_requests_as_poold_admits(task, fields, told):
    assert sequences_for(evolve(LLAMA_8B, task=task), **fields) == told


@pytest.mark.parametrize(
    ("draft", "version", "reloads"),
    [
        ({"method": "mtp"}, "0.36.0", True),
        ({"method": "qwen3_next_mtp"}, "0.35.0", False),
        ({"method": "mtp", "model": "org/head"}, "0.36.0", False),
        ({"method": "eagle3"}, "0.36.0", False),
    ],
)
def test_level_2_restores_only_a_draft_that_is_in_the_models_own_files(draft, version, reloads):
    spec = spec_of(args=["--speculative-config", json.dumps(draft)])
    assert spec.rules.reloads_all_weights(spec, version) is reloads


def test_quantization_is_seen_in_its_own_file():
    declared = {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}}
    model = facts(known.LLAMA_8B, 8 * GIB, **declared)
    assert (model.quantized, model.kv_bytes_per_token) == (True, 64 * KIB)


def test_a_hybrid_gguf_keeps_a_cache_only_for_its_attention_layers():
    header = {"block_count": 40, "full_attention_interval": 4, "context_length": 131_072, "attention.head_count": 16}
    header |= {"attention.head_count_kv": 2, "attention.key_length": 256, "attention.value_length": 256}
    fields = {"model_path": "/m.gguf", "max_model_len": 131_072}
    model = gguf_facts(ModelFiles(16 * GIB, {"gguf": header}), spec_of(**fields), ())
    assert allocate(model, [24], **fields).fraction * 24 == pytest.approx(19.5, abs=0.01)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["--kv-cache-dtype fp8"], ("--kv-cache-dtype", "fp8")),
        (["--dtype=half --seed 1"], ("--dtype=half", "--seed", "1")),
        (['--hf-overrides {"a": 1}'], ("--hf-overrides", '{"a": 1}')),
        (["--chat-template", "a b", "--x=c d"], ("--chat-template", "a b", "--x=c d")),
    ],
)
def test_a_flag_and_its_value_in_one_item_are_split(given, words):
    assert spec_of(args=given).args == words


def test_a_reserved_flag_in_one_item_is_refused_but_a_stored_one_still_opens():
    with pytest.raises(PoolError, match="must not hold --port"):
        spec_of(args=["--port 80"])
    assert codec.read({"alias": "m", "model_name": "m", "args": ["--port 80"]}, ModelSpec).args == ("--port 80",)


def test_facts_without_layers_are_sized_by_their_bytes_for_a_token():
    model = ModelFacts(weights_bytes=GIB, kv_bytes_per_token=128 * KIB, context=8192)
    assert tokens_of(allocate(model, [H100])) == pytest.approx(134_000, abs=1000)
