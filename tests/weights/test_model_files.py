"""The real Hub library, against a small hub on loopback."""

import json
import subprocess
import sys

import pytest

from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.allocation import Allocation
from poold.engines.vllm.command import vllm_command
from poold.models.spec import ModelSpec
from poold.weights.files import cached_models
from poold.weights.folder import weight_files
from tests.support.stand_ins.hub import Hub
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, model_folder
from tests.weights.reading import fetch_files, inspect_files


@pytest.fixture
async def hub(aiohttp_server, tmp_path):
    return await Hub.serve(aiohttp_server, tmp_path)


def spec(name, **fields):
    return ModelSpec(alias="m", model_name=name, **fields)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model.safetensors", "pytorch_model.bin", "onnx/model.safetensors"], ["model.safetensors"]),
        (["pytorch_model.bin", "training_args.bin", "tf_model.h5"], ["pytorch_model.bin"]),
        (["consolidated.safetensors", "model-1-of-1.safetensors"], ["model-1-of-1.safetensors"]),
        (["consolidated.safetensors", "params.json", "model-1-of-1.safetensors"], ["consolidated.safetensors"]),
    ],
)
def test_one_set_of_weights_is_counted(names, chosen):
    assert weight_files(names) == chosen


async def test_a_folder_is_read_and_a_missing_or_empty_one_is_worth_waiting_for(tmp_path):
    local = ModelSpec(alias="m", model_name="ignored/name", model_path=str(tmp_path / "mount"))
    for _ in range(2):
        with pytest.raises(EngineFailure, match="does not exist or is empty") as failure:
            await inspect_files(local, {})
        assert failure.value.retry is Retry.WHEN_FILES_APPEAR
        (tmp_path / "mount").mkdir(exist_ok=True)
    model_folder(tmp_path / "mount", QWEN_SMALL, 12345)
    files = await inspect_files(local, {})
    assert (files.weights_bytes, files.configs["config.json"]) == (12345, QWEN_SMALL)

    (tmp_path / "mount/config.json").write_text("{")
    with pytest.raises(EngineFailure, match=r"config\.json is not valid JSON"):
        await inspect_files(local, {})


async def test_sizes_come_from_metadata_without_a_download(hub):
    files = await inspect_files(spec("org/open"), hub.environ)
    assert (files.weights_bytes, files.configs["config.json"]) == (len(hub.WEIGHTS), QWEN_SMALL)
    assert hub.downloaded == ["config.json"]


async def test_only_what_vllm_needs_is_downloaded_and_the_cache_then_serves_offline(hub):
    with pytest.raises(EngineFailure, match="HF_HUB_OFFLINE"):
        await fetch_files(spec("org/open"), hub.environ | {"HF_HUB_OFFLINE": "1"}, print)
    assert hub.calls == 0

    await fetch_files(spec("org/open"), hub.environ, print)
    assert sorted(hub.downloaded) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert cached_models(hub.environ) == ("org/open",)

    calls = hub.calls
    files = await fetch_files(spec("org/open", env={"HF_HUB_OFFLINE": "1"}), hub.environ, print)
    assert (files.weights_bytes, hub.calls) == (len(hub.WEIGHTS), calls)

    await hub.server.close()
    assert (await fetch_files(spec("org/open"), hub.environ, print)).offline


async def test_vllm_finds_offline_what_was_fetched_into_a_download_dir(hub, tmp_path):
    elsewhere = spec("org/open", args=("--download-dir", str(tmp_path / "large-disk")))
    await fetch_files(elsewhere, hub.environ, print)
    env = hub.environ | vllm_command((), elsewhere, Allocation(), port=1).env | {"HF_HUB_OFFLINE": "1"}

    as_vllm_does = "import huggingface_hub as hub; print(hub.hf_hub_download('org/open', 'config.json'))"
    found = subprocess.run([sys.executable, "-c", as_vllm_does], env=env, capture_output=True, text=True)

    assert found.stdout.startswith(str(tmp_path / "large-disk")), found.stderr


async def test_a_mistyped_or_gated_model_is_named_as_such_and_env_gives_the_token(hub):
    for name, says in (("org/typo", "has no model 'org/typo'"), ("org/gated", "is a gated model")):
        with pytest.raises(EngineFailure, match=says) as failure:
            await fetch_files(spec(name), hub.environ, print)
        assert failure.value.retry is Retry.NEVER
    assert (await inspect_files(spec("org/gated", env={"HF_TOKEN": hub.TOKEN}), hub.environ)).weights_bytes


async def test_a_hub_that_is_down_is_worth_another_try(hub):
    await hub.server.close()
    with pytest.raises(EngineFailure, match="does not answer") as failure:
        await inspect_files(spec("org/open"), hub.environ)
    assert failure.value.retry is Retry.SOON


@pytest.mark.parametrize(
    ("loaded", "others", "indexed"),
    [
        (["model-00001-of-00002", "model-00002-of-00002"], ["model"], True),
        (["model"], ["model.fp32-00001-of-00002", "model.fp32-00002-of-00002"], False),
    ],
)
async def test_only_the_loaded_files_count_and_are_found_in_the_cache(tmp_path, loaded, others, indexed):
    (snapshot := tmp_path / "models--org--m/snapshots/main").mkdir(parents=True)
    for name in loaded + others:
        (snapshot / f"{name}.safetensors").write_bytes(bytes(100))
    if indexed:
        index = {"weight_map": {name: f"{name}.safetensors" for name in loaded}}
        (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))

    files = await inspect_files(spec("org/m"), {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})

    assert files.weights_bytes == 100 * len(loaded)
