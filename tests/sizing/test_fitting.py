"""From config.json to GPUs and a fraction."""

import asyncio

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.gpus import Device, DeviceKind
from poold.engines.flags import value_of
from poold.engines.vllm.config import VllmConfig
from poold.engines.vllm.engine import Vllm
from poold.engines.vllm.sizing.facts import facts_of
from poold.models.spec import ModelSpec
from poold.sizing.fitting import DeviceSpace, fit
from poold.sizing.sizer import ModelFacts
from poold.util.units import GIB
from poold.weights.files import ModelFiles
from tests.support.stand_ins.models import model_folders as known

KIB = 1024


def facts(config, weights_bytes=GIB, *args, **other_files):
    return facts_of(ModelFiles(weights_bytes, {"config.json": config} | other_files), args)


def spec_of(**fields):
    return codec.read_strictly({"alias": "m", "model_name": "org/m"} | fields, ModelSpec)


def allocate(model, gpus_gib, foreign_gib=0, **fields):
    spec = spec_of(**fields)
    devices = [
        Device(index=at, total_bytes=size * GIB, foreign_bytes=int(foreign_gib * GIB))
        for at, size in enumerate(gpus_gib)
    ]
    return fit(spec, model, [DeviceSpace.of(device, (), GIB // 2) for device in devices], "host").allocation


LLAMA_8B = facts(known.LLAMA_8B, known.LLAMA_8B_BYTES)
LLAMA_70B = facts(known.LLAMA_70B, known.LLAMA_70B_BYTES)
QWEN_SMALL = facts(known.QWEN_SMALL, known.QWEN_SMALL_BYTES)
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024}
BERT = {"model_type": "bert", "hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("config", "args", "bytes_per_token"),
    [
        (known.LLAMA_8B, (), 128 * KIB),
        (known.LLAMA_70B, (), 320 * KIB),
        (known.LLAMA_8B, ("--kv-cache-dtype", "fp8"), 64 * KIB),
        (known.LLAMA_8B, ("--dtype=float32",), 256 * KIB),
        (known.LLAMA_8B | {"head_dim": 256}, (), 256 * KIB),
        ({"model_type": "llava", "text_config": known.LLAMA_8B}, (), 128 * KIB),
        (known.LLAMA_8B | {"layer_types": ["linear_attention"] * 24 + ["full_attention"] * 8}, (), 32 * KIB),
        (known.LLAMA_8B | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, (), 70_272),
        (GPT2, (), 36 * KIB),
        (BERT, (), 0),
    ],
)
def test_kv_cache_bytes_per_token(config, args, bytes_per_token):
    assert facts(config, GIB, *args).kv_bytes_per_token == bytes_per_token


def test_weights_are_counted_as_they_will_be_loaded():
    awq = known.LLAMA_8B | {"quantization_config": {"quant_method": "awq"}}
    assert facts(known.LLAMA_8B | {"torch_dtype": "float32"}, 8 * GIB).weights_bytes == 4 * GIB
    assert facts(known.LLAMA_8B, 8 * GIB, "--dtype", "float32").weights_bytes == 16 * GIB
    assert (facts(awq, 5 * GIB).weights_bytes, facts(awq).quantized) == (5 * GIB, True)
    assert facts(known.LLAMA_8B, 10 * GIB, "-q", "fp8").weights_bytes == 6 * GIB


def test_the_context_is_the_one_that_vllm_derives():
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}
    assert LLAMA_8B.context == 131072
    assert facts(known.QWEN_SMALL | yarn).context == 32768
    assert facts(known.QWEN_SMALL | {"rope_scaling": {"type": "linear", "factor": 2}}).context == 65536
    assert facts(BERT, **{"sentence_bert_config.json": {"max_seq_length": 256}}).context == 256


def test_a_small_model_takes_only_what_the_default_cache_needs():
    allocation = allocate(QWEN_SMALL, [80])
    assert allocation.fraction * 80 == pytest.approx(1.02 * (0.92 + 1.55 + 131_072 * 12 * KIB / GIB), abs=0.03)
    assert allocation.max_model_len is None


def test_an_embedding_model_needs_no_cache():
    assert allocate(facts(BERT, 90_000_000), [24]).fraction * 24 < 1.7


def test_the_cache_shrinks_towards_one_request_before_the_context_does():
    allocation = allocate(QWEN_SMALL, [24], foreign_gib=17.5)
    assert (allocation.devices, allocation.max_model_len) == ((0,), None)
    assert allocation.fraction * 24 == pytest.approx(24 - 17.5 - 0.5 - 3, abs=0.01)


def test_an_8b_model_with_a_128k_context_fits_a_24_gib_card_with_a_desktop_on_it():
    allocation = allocate(LLAMA_8B, [24], foreign_gib=1.2)
    assert allocation.max_model_len == 13312
    assert allocation.fraction * 24 <= 24 - 1.2 - 0.5 - 3
    assert "max_model_len lowered from 131,072 to 13,312" in allocation.sums


def test_the_room_for_sleepers_goes_last():
    assert allocate(LLAMA_8B, [20]).fraction * 20 == pytest.approx(19, abs=0.01)


def test_a_model_that_has_its_gpus_to_itself_leaves_room_for_cuda_and_nccl():
    assert allocate(LLAMA_8B, [48], exclusive=True).fraction * 48 == pytest.approx(48 - 0.5 - 0.5, abs=0.01)
    assert allocate(LLAMA_8B, [24] * 2, exclusive=True).fraction * 24 == pytest.approx(24 - 0.5 - 2, abs=0.01)


def test_a_context_that_the_user_set_is_never_lowered():
    assert allocate(LLAMA_8B, [24], max_model_len=8192).max_model_len == 8192
    with pytest.raises(PoolError, match=r"needs 33\.2 GiB, and 23\.5 GiB is available") as refusal:
        allocate(LLAMA_8B, [24], max_model_len=131072)
    assert refusal.value.code is Code.RESOURCE_INSUFFICIENT


@pytest.mark.parametrize(
    ("model", "gpus", "devices"),
    [
        (LLAMA_8B, [80] * 8, (0,)),
        (LLAMA_8B, [24] * 4, (0, 1)),
        (LLAMA_70B, [80] * 8, (0, 1, 2, 3)),
        (LLAMA_70B, [80] * 3, (0, 1)),
        (LLAMA_70B, [24, 80, 24, 80], (1, 3)),
    ],
)
def test_the_fewest_equal_gpus_that_divide_the_heads_are_taken(model, gpus, devices):
    assert allocate(model, gpus).devices == devices


@pytest.mark.parametrize(
    ("model", "fields", "gpus", "tensor_parallel", "weights"),
    [
        (LLAMA_8B, {"args": ["-pp", "2"]}, 2, 1, "7.5 GiB"),
        (LLAMA_70B, {"args": ["--pipeline-parallel-size=2"]}, 4, 2, "32.9 GiB"),
        (LLAMA_8B, {"args": ["-pp", "2"], "tensor_parallel_size": 2}, 4, 2, "3.7 GiB"),
        (LLAMA_8B, {"args": ["--data-parallel-size", "3"]}, 3, 1, "15.0 GiB"),
        (LLAMA_8B, {"args": ["-dp", "2"], "gpu_id": "0,1,2,3"}, 4, 2, "7.5 GiB"),
        (LLAMA_8B, {"gpu_id": "0,1", "tensor_parallel_size": 1}, 2, 1, "15.0 GiB"),
    ],
)
def test_the_gpus_and_the_flags_agree_on_vllms_world(model, fields, gpus, tensor_parallel, weights):
    allocation = allocate(model, [80] * 8, **fields)
    argv = asyncio.run(Vllm(VllmConfig(image="i"), {}).command(spec_of(**fields), allocation, port=1)).argv

    assert (len(allocation.devices), value_of(argv, "--tensor-parallel-size")) == (gpus, str(tensor_parallel))
    assert f": {weights} of weights" in allocation.sums


@pytest.mark.parametrize("fields", [{"gpu_id": "0"}, {"gpu_id": "0,1", "tensor_parallel_size": 2}])
def test_too_few_pinned_gpus_for_a_pipeline_are_refused(fields):
    with pytest.raises(PoolError, match="the parallel sizes in args need a multiple of"):
        allocate(QWEN_SMALL, [24] * 4, args=["-pp", "2"], **fields)


def test_a_pipeline_on_a_cpu_shares_the_one_ram():
    ram = DeviceSpace.of(Device(index=-1, kind=DeviceKind.CPU, total_bytes=64 * GIB), (), 0)
    assert fit(spec_of(args=["-pp", "2"]), QWEN_SMALL, [ram], "host").devices == (-1,)


def test_a_share_that_the_user_set_is_kept():
    assert allocate(LLAMA_8B, [80], gpu_memory_utilization=0.85).fraction == 0.85
    assert allocate(QWEN_SMALL, [24], memory_gib=2).fraction == 0.0833
    with pytest.raises(PoolError, match=r"15\.0 GiB for its weights alone, and its spec makes 8\.0 GiB available"):
        allocate(LLAMA_8B, [80], memory_gib=8)


def test_with_no_estimate_it_takes_up_to_nine_tenths_and_says_so():
    assert allocate(ModelFacts(), [80]).fraction == 0.9
    assert allocate(ModelFacts(), [80], foreign_gib=35).fraction == 0.5
    assert "no estimate" in allocate(ModelFacts(), [80]).sums


values = st.none() | st.booleans() | st.integers(-5, 2**70) | st.integers(1, 128) | st.floats() | st.text(max_size=5)
RARE_KEYS = ["sliding_window", "compress_ratios", "state_size", "block_configs", "full_attention_interval"]
keys = st.sampled_from(
    [*known.LLAMA_8B, *GPT2, "head_dim", "kv_lora_rank", "layer_types", "text_config", "factor", *RARE_KEYS]
)
damage = st.dictionaries(keys, values | st.lists(values, max_size=3) | st.dictionaries(keys, values, max_size=3))


@seed(3)
@settings(max_examples=300, database=None, deadline=None)
@given(damage, st.integers(0, 200 * GIB), st.lists(st.sampled_from([8, 24, 80]), min_size=1, max_size=8))
def test_any_config_is_refused_or_gets_a_share_that_fits(changes, weights_bytes, gpus):
    model = facts(known.LLAMA_8B | changes, weights_bytes)
    assert codec.from_json(codec.to_json(model), ModelFacts) == model
    try:
        allocation = allocate(model, gpus)
    except PoolError as error:
        assert error.code is Code.RESOURCE_INSUFFICIENT
        return
    shares = [allocation.fraction * gpus[index] for index in allocation.devices]
    assert all(0 < share <= gpus[index] - 0.5 for share, index in zip(shares, allocation.devices, strict=True))
    assert sum(shares) * GIB >= (model.weights_bytes or 0)
