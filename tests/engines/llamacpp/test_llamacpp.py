import os

import pytest

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.failures import Retry
from poold.domain.gpus import Device, DeviceKind, even_split
from poold.domain.models.allocation import Allocation
from poold.engines.flags import value_of
from poold.engines.llamacpp.config import LlamaCppConfig
from poold.engines.llamacpp.engine import LlamaCpp
from poold.engines.llamacpp.facts import facts_of
from poold.models.spec import ModelSpec
from poold.sizing.fitting import DeviceSpace, fit
from poold.sizing.sizer import ModelFacts
from poold.util.units import GIB
from poold.weights.files import ModelFiles
from tests.support.stand_ins.models.tiny_gguf import KV_BYTES_PER_TOKEN, write_model

ENGINE = LlamaCpp(LlamaCppConfig(), os.environ)


def spec(**fields):
    return codec.read_strictly({"alias": "m", "model_path": "/models/m.gguf", **fields}, ModelSpec)


@pytest.mark.parametrize(
    ("fields", "engine"),
    [
        ({}, "llamacpp"),
        ({"model_path": "/m.GGUF"}, "llamacpp"),
        ({"model_path": "/m"}, "vllm"),
        ({"engine": "vllm"}, "vllm"),
        ({"model_path": "/blobs/sha256-1", "engine": "llamacpp"}, "llamacpp"),
    ],
)
def test_a_gguf_path_selects_it_and_the_choice_survives_storing(fields, engine):
    assert spec(**fields).engine == engine
    assert codec.read(codec.write_briefly(spec(**fields)), ModelSpec).engine == engine


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"args": ["-c", "5"]}, "-c: set max_model_len"),
        ({"args": ["--n_gpu_layers", "5"]}, "set gpu_layers"),
        ({"args": ["--tools", "all"]}, "only the inference routes"),
        ({"loras": {"a": "/a"}}, "put --lora in args"),
        ({"model_path": None, "engine": "llamacpp"}, "model_path"),
        ({"engine": "vllm", "gpu_layers": 3}, "gpu_layers is only for"),
    ],
)
def test_refuses_what_makes_no_sense_for_it(fields, complaint):
    with pytest.raises(PoolError, match=complaint):
        spec(**fields)


def test_flags_that_only_vllm_reserves_are_free():
    assert spec(args=["--lora", "/a.gguf"]).args


def test_runs_no_more_requests_than_it_has_slots():
    assert [each.slots for each in (spec(), spec(capacity=2), spec(args=["-np", "16"]))] == [4, 2, 16]


@pytest.mark.parametrize(
    ("gpus", "split"),
    [((0,), "1.00"), ((0, 1), "0.50,0.50"), ((0, 2), "0.50,0.00,0.50"), ((0, 1, 2), "0.33,0.33,0.34")],
)
def test_split_by_host_index(gpus, split):
    assert even_split(gpus) == split


@pytest.mark.parametrize("count", range(1, 17))
def test_split_is_even_and_sums_to_one(count):
    percents = [round(float(share) * 100) for share in even_split(range(count)).split(",")]
    assert sum(percents) == 100 and max(percents) - min(percents) <= 1


@pytest.mark.parametrize(
    ("fields", "devices", "wanted"),
    [
        ({}, (0, 2, 3), {"--tensor-split": "0.33,0.33,0.34", "--n-gpu-layers": "999", "--ctx-size": "4096"}),
        ({"gpu_layers": 7}, (1,), {"--tensor-split": "1.00", "--n-gpu-layers": "7"}),
        ({"gpu_layers": 7}, (-1,), {"--tensor-split": None, "--n-gpu-layers": "0"}),
        ({"args": ["-np", "2"]}, (0,), {"--ctx-size": "8192", "--alias": "m", "--port": "8123"}),
    ],
)
async def test_command_line(fields, devices, wanted):
    command = await ENGINE.command(spec(**fields), Allocation(devices=devices, max_model_len=4096), 8123)
    assert {flag: value_of(command.argv, flag) for flag in wanted} == wanted


async def test_its_size_comes_from_the_file(tmp_path):
    first = write_model(tmp_path / "m.gguf", context=777, tensors_per_file=8)
    facts = await ENGINE.inspect(spec(model_path=str(first), gpu_layers=1))
    assert facts.weights_bytes == sum(part.stat().st_size for part in tmp_path.iterdir())
    assert (facts.context, facts.kv_bytes_per_token, facts.share_on_gpus) == (777, KV_BYTES_PER_TOKEN, 1 / 3)


@pytest.mark.parametrize(
    ("kind", "device_gib", "on_gpus", "share_gib", "context"),
    [
        (DeviceKind.GPU, 80, 1, 4 + 1 + 8, 65_536),
        (DeviceKind.GPU, 80, 0.5, 2 + 1 + 4, 65_536),
        (DeviceKind.CPU, 80, 0.5, 4 + 1 + 8, 65_536),
        (DeviceKind.GPU, 8, 1, 7, 16_384),
    ],
)
def test_its_share_holds_one_context(kind, device_gib, on_gpus, share_gib, context):
    sizes = {"weights_bytes": 4 * GIB, "overhead_bytes": GIB, "kv_bytes_per_token": 1 << 17, "context": 65_536}
    facts = ModelFacts(**sizes, fixed_cache=True, share_on_gpus=on_gpus)
    space = DeviceSpace.of(Device(kind=kind, total_bytes=device_gib * GIB), (), 0)
    allocation = fit(spec(), facts, [space], "host").allocation
    assert allocation.fraction * device_gib == pytest.approx(share_gib, abs=0.01)
    assert allocation.max_model_len == context


@pytest.mark.parametrize("args", [["--cpu-moe"], ["-ncmoe", "30"], ["-ot", "exps=CPU"]])
def test_a_model_with_experts_in_ram_gets_the_share_that_it_is_given(args):
    files = ModelFiles(40 * GIB, {"gguf": {"block_count": 36, "context_length": 8192}})
    model = spec(args=args, memory_gib=12)
    space = DeviceSpace.of(Device(index=0, total_bytes=24 * GIB), (), GIB // 2)
    assert fit(model, facts_of(files, model, model.args), [space], "host").allocation.fraction == 0.5


def test_finds_a_lack_of_memory_in_the_log():
    failure = ENGINE.diagnose(
        "0.00.009.765 E llama_init_from_model: failed to initialize the context: std::bad_alloc\n"
        "0.00.011.423 E srv          main: exiting due to model loading error\n"
    )
    assert (failure.code, failure.retry) == (Code.RESOURCE_INSUFFICIENT, Retry.SOON)
    assert failure.message.endswith(": llama_init_from_model: failed to initialize the context: std::bad_alloc")
    assert ENGINE.diagnose("0.00.031.658 I srv          main: model loaded\n") is None
