"""Models and adapters whose files are missing, cut short or refused by vLLM."""

import io
import json
import math
import os
import struct
import zipfile

import pytest

from poold.domain.failures import EngineFailure, Retry
from poold.engines.vllm.adapters import bad_adapters
from poold.models.spec import ModelSpec
from poold.weights.folder import Rigour, read_folder
from tests.support.stand_ins.hub import Hub
from tests.support.stand_ins.models.model_folders import QWEN_SMALL
from tests.support.stand_ins.models.tiny_gguf import write_model
from tests.weights.reading import fetch_files, has_local_files, inspect_files

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in "12")
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode()}
CONFIG = {"config.json": json.dumps(QWEN_SMALL | {"vocab_size": 100, "time_step_limit": [0, math.inf]}).encode()}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
LAYER = "base_model.model.model.layers.0.self_attn.o_proj"
MATRICES = {f"{LAYER}.lora_A.weight": [8, 896], f"{LAYER}.lora_B.weight": [896, 8]}
LORA = {"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}


def framed(header, data_bytes):
    return struct.pack("<Q", len(header)) + header.encode() + bytes(data_bytes)


def safetensors(shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    return framed(json.dumps(header), end)


def one_tensor(shape="[2]", offsets="[0, 8]", dtype='"F32"'):
    return framed(f'{{"w": {{"dtype": {dtype}, "shape": {shape}, "data_offsets": {offsets}}}}}', 8)


def write(folder, files):
    """Text makes a link. The files are dated as if their copy had ended."""
    for name, data in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(data, str):
            path.symlink_to(data)
        elif data is not None:
            path.write_bytes(data)
            os.utime(path, (0, 0))
    return str(folder)


WHOLE = one_tensor()
DAMAGE = [
    ("../blobs/gone", "is a link to ../blobs/gone"),
    (b"", "is empty"),
    (POINTER, "is only a Git LFS pointer"),
    (WHOLE[:-1], "is incomplete: it has"),
    (WHOLE[:20], "is incomplete: it ends inside"),
    (WHOLE + b"x", "is damaged"),
    (b"<html>Not found</html>", "is damaged"),
    (framed("{]", 0), "is damaged"),
    *((one_tensor(shape=shape), "is damaged") for shape in ("[1e999]", "[NaN]", "[-2]", "[3]", "2", '["2"]')),
    *((one_tensor(offsets=offsets), "is damaged") for offsets in ("[0, 1e999]", "[4, 12]", "[8]")),
    (one_tensor(dtype="null"), "is damaged"),
]


@pytest.mark.parametrize(
    ("files", "says"),
    [({}, "is missing"), (INDEX, "is missing"), *(({SECOND: data}, says) for data, says in DAMAGE)],
)
async def test_a_bad_shard_is_named_and_waited_for(tmp_path, files, says):
    spec = ModelSpec(alias="m", model_path=write(tmp_path, CONFIG | {FIRST: WHOLE} | files))
    with pytest.raises(EngineFailure, match=f"{SECOND} {says}") as failure:
        await inspect_files(spec, {})
    assert failure.value.retry is Retry.WHEN_FILES_APPEAR and not has_local_files(spec)
    write(tmp_path, {SECOND: WHOLE})
    assert has_local_files(spec)


async def test_a_start_waits_for_the_first_weights_and_the_end_of_an_archive(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("data.pkl", bytes(100))
    spec = ModelSpec(alias="m", model_path=write(tmp_path, CONFIG))
    for says, data in (("no weights", archive.getvalue()[:60]), ("has no end", archive.getvalue())):
        with pytest.raises(EngineFailure, match=says):
            await fetch_files(spec, {}, print)
        assert not has_local_files(spec)
        write(tmp_path, {"pytorch_model.bin": data})
    assert has_local_files(spec)


@pytest.mark.parametrize(
    ("files", "loaded"),
    [
        ({f"model-0000{n}-of-00002.safetensors": WHOLE for n in "012"}, 3),
        ({f"model-{n}-of-10.safetensors": WHOLE for n in range(1, 11)}, 10),
        (INDEX | {"params.json": b"{}", "consolidated.safetensors": WHOLE}, 1),
        ({"model.safetensors": WHOLE, "._model.safetensors": b"x", "pytorch_model.bin": POINTER}, 1),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "t/a.safetensors"}}', "t/a.safetensors": WHOLE}, 1),
    ],
)
def test_unusual_but_whole_folders_pass(tmp_path, files, loaded):
    write(tmp_path, CONFIG | files)
    assert len(read_folder(tmp_path, Rigour.FULL)[0]) == loaded


async def test_a_loader_that_reads_no_shards_needs_none(tmp_path):
    spec = ModelSpec(alias="m", model_path=write(tmp_path, CONFIG | INDEX), args=("--load-format", "dummy"))
    assert (await fetch_files(spec, {}, print)).configs


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (b'{"text_config": {"rope_scaling": {"factor": 1e999}}}', "gives factor as inf"),
        (b'{"hidden_size": NaN}', "gives hidden_size as nan"),
        (b"[]", "is not a JSON object"),
        (b"\xef\xbb\xbf{}", "byte order mark"),
        ("../gone", "is a link"),
    ],
)
async def test_a_bad_config_is_named(tmp_path, config, says):
    spec = ModelSpec(alias="m", model_path=write(tmp_path, {"config.json": config, "model.safetensors": WHOLE}))
    with pytest.raises(EngineFailure, match=f"config.json .*{says}"):
        await inspect_files(spec, {})


async def test_a_hub_model_is_checked_and_a_shard_that_is_cut_short_is_fetched_again(aiohttp_server, tmp_path):
    hub, spec = await Hub.serve(aiohttp_server, tmp_path), ModelSpec(alias="m", model_name="org/open")
    hub.files = CONFIG | {FIRST: WHOLE}
    with pytest.raises(EngineFailure, match=f"{SECOND} is missing") as failure:
        await inspect_files(spec, hub.environ)
    assert failure.value.retry is Retry.NEVER

    hub.files[SECOND] = whole = safetensors({"b": [100]})
    await fetch_files(spec, hub.environ, print)
    [shard] = tmp_path.rglob(SECOND)
    os.truncate(shard, 100)
    with pytest.raises(EngineFailure, match=f"{SECOND} is incomplete"):
        await inspect_files(spec, hub.environ | {"HF_HUB_OFFLINE": "1"})
    await fetch_files(spec, hub.environ, print)
    assert shard.read_bytes() == whole


@pytest.mark.parametrize("cut", [None, 0, 30, -40])
async def test_a_gguf_model_waits_for_all_of_its_last_part(tmp_path, cut):
    spec = ModelSpec(alias="m", model_path=str(write_model(tmp_path / "m.gguf", tensors_per_file=8)))
    parts = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    write(tmp_path, parts | {(last := max(parts)): None if cut is None else parts[last][:cut]})
    with pytest.raises(EngineFailure, match=last) as failure:
        await inspect_files(spec, {}, gguf=True)
    assert failure.value.retry is Retry.WHEN_FILES_APPEAR and not has_local_files(spec)
    write(tmp_path, parts)
    assert has_local_files(spec)


async def faults_of(tmp_path, config, weights):
    files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": weights}
    base = write(tmp_path / "base", CONFIG | {"model.safetensors": WHOLE})
    spec = ModelSpec(alias="m", model_path=base, loras={"a": write(tmp_path / "a", files)})
    return bad_adapters(spec, await inspect_files(spec, {})).get("a", "")


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (LORA | {"modules_to_save": ["score", "lm_head"]}, "replaces lm_head (modules_to_save)"),
        (LORA | {"bias": "all"}, "bias is 'all'"),
        (LORA | {"lora_bias": True}, "lora_bias"),
        (LORA | {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        (LORA | {"alora_invocation_tokens": [1]}, "Activated LoRA"),
        (LORA | {"layer_replication": [[0, 1]]}, "layer_replication"),
        (LORA | {"use_qalora": True}, "QALoRA"),
        (LORA | {"r": math.inf}, "no rank"),
        (LORA | {"lora_alpha": math.nan}, "lora_alpha"),
        (LORA | {"rank_pattern": {"o_proj": 0}}, "rank_pattern"),
        (LORA | {"alpha_pattern": {"o_proj": math.inf}}, "alpha_pattern"),
        ({"r": 8, "lora_alpha": 16}, "no target_modules"),
    ],
)
async def test_what_vllm_refuses_in_an_adapters_config_is_named(tmp_path, config, says):
    assert says in await faults_of(tmp_path, config, safetensors(MATRICES))


@pytest.mark.parametrize(
    ("weights", "says"),
    [
        (one_tensor(shape="[1e999]"), "adapter_model.safetensors is damaged"),
        (POINTER, "Git LFS pointer"),
        (None, "has no adapter_model.safetensors"),
        (safetensors(MATRICES | {"base_model.model.lm_head.weight": [1]}), "lm_head.weight, which is not a LoRA"),
        (safetensors({f"{LAYER}.lora_A.weight": [8, 896]}), "lacks the matrix"),
        (safetensors(MATRICES | {f"{LAYER}.lora_A.weight": [32, 896]}), "rank 32"),
        (safetensors({"e.lora_embedding_A": [8, 104], "e.lora_embedding_B": [896, 8]}), "104 tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_what_vllm_refuses_in_an_adapters_weights_is_named(tmp_path, weights, says):
    assert says in await faults_of(tmp_path, LORA, weights)


async def test_an_adapter_may_have_a_classifier_and_a_copy_of_the_embeddings(tmp_path):
    config = LORA | {"task_type": "SEQ_CLS", "modules_to_save": ["pre_classifier", "score"], "init_lora_weights": "eva"}
    extra = {"base_model.model.score.weight": [2, 896], "base_model.model.lm_head.base_layer.weight": [100, 896]}
    assert await faults_of(tmp_path, config, safetensors(MATRICES | extra)) == ""
