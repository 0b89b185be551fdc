"""`poold import ollama`, on stores as Ollama writes them. tests/e2e/ollama imports one from the real program."""

import hashlib
import json
import re
import tomllib

import gguf
import pytest

from tests.support.commands import poold
from tests.support.stand_ins.models.tiny_gguf import write_model

LIBRARY = "registry.ollama.ai/library"


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, data):
        return self.folder / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"

    def add(self, path, **layers):
        for data in layers.values():
            self.blob(data).write_bytes(data)
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": self.blob(data).name.replace("-", ":")}
            for kind, data in layers.items()
        ]
        (manifest := self.folder / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"layers": listed}))
        return manifest

    def header(self, architecture, *keys):
        writer = gguf.GGUFWriter(path := self.folder.parent / "header.gguf", architecture)
        for key in keys:
            writer.add_uint32(f"{architecture}.{key}", 1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return path.read_bytes()


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "my models")


@pytest.fixture
def weights(tmp_path):
    return write_model(tmp_path / "tiny.gguf").read_bytes()


async def test_names_layers_and_parameters_are_carried_over(store, weights, tmp_path):
    parameters = {"num_ctx": 99_999, "num_predict": -1, "num_gpu": 0, "temperature": 0, "stop": ["<|end|>"]}
    parameters |= {"min_p": 0.1, "use_mmap": True}
    system = 'Sei kurz.\r\nSag "ü".'
    layers = {"projector": b"sees", "adapter": b"tunes", "system": system.encode(), "messages": b"[]"}
    store.add(f"{LIBRARY}/llama3.1/8b", model=weights, params=json.dumps(parameters).encode("utf-8-sig"), **layers)
    for path in (f"{LIBRARY}/plain/1b", f"{LIBRARY}/plain/latest", "hf.co/org/Plain-GGUF/Q4_K_M"):
        store.add(path, model=weights)
    store.add("registry.ollama.ai/team/embed/latest", model=store.header("bert", "pooling_type"))
    (store.folder / "manifests/.DS_Store").write_text("")

    done = await poold(None, "import", "ollama", env={"OLLAMA_MODELS": str(store.folder)})
    models = tomllib.loads(done.out)["models"]
    assert models.pop("llama3.1:8b") == {
        "engine": "llamacpp",
        "model_path": str(store.blob(weights)),
        "min_replicas": 0,
        "max_model_len": 512,
        "gpu_layers": 0,
        "defaults": {"temperature": 0, "stop": ["<|end|>"], "stop_sequences": ["<|end|>"]},
        "args": ["--mmproj", str(store.blob(b"sees")), "--lora", str(store.blob(b"tunes")), "--min-p", "0.1"],
        "system_prompt": system,
    }
    assert models.pop("team/embed")["args"] == ["--embeddings"]
    ((name, plain),) = models.items()
    assert {name, *plain["aliases"]} == {"plain", "plain:1b", "hf.co/org/Plain-GGUF:Q4_K_M"}
    assert "use_mmap is not carried over" in done.err and "messages is not carried over" in done.err
    (config := tmp_path / "poold.toml").write_text(done.out)
    await poold(None, "check", config)


async def test_what_cannot_run_is_named_with_a_way_out(store, weights):
    store.add(f"{LIBRARY}/gpt-oss/20b", model=store.header("gptoss"))
    store.add(f"{LIBRARY}/gemma3/4b", model=store.header("gemma3", "vision.block_count"))
    store.add(f"{LIBRARY}/gemma3/1b", model=store.header("gemma3"))
    store.add(f"{LIBRARY}/old/latest", model=store.header("llama"))
    store.add(f"{LIBRARY}/big/cloud")
    store.add(f"{LIBRARY}/tensors/latest", tensor=b"1")
    store.add(f"{LIBRARY}/cut/latest", model=weights[:-9])
    store.add(f"{LIBRARY}/gone/latest", model=b"gone")
    store.blob(b"gone").unlink()
    store.add(f"{LIBRARY}/garbled/latest").write_text("{")
    store.add(f"{LIBRARY}/outside/latest").write_text('{"layers": [{"mediaType": "model", "digest": "../../x"}]}')
    store.folder.chmod(0o700)

    done = (await poold(None, "import", "ollama", store.folder, "--json")).json
    assert set(done["config"]["models"]) == {"gpt-oss:20b", "gemma3:4b", "gemma3:1b", "old"}
    notes = dict(each.split(": ", 1) for each in done["notes"])
    for name, words in {
        "gpt-oss:20b": "cannot load.*model_name",
        "gemma3:4b": "cannot load.*model_name",
        "gemma3:1b": "may not load.*model_name",
        "old": "--chat-template",
        "big:cloud": "remote service",
        "tensors": "poold models add",
        "cut": "incomplete",
        "gone": "Pull the model again",
        "garbled": "truncated",
        "outside": "digest",
    }.items():
        assert re.search(words, notes[name]), name
    assert f"setfacl -m u:poold:x '{store.folder}'" in done["notes"][-1]


async def test_a_folder_without_models_is_refused(tmp_path):
    assert str(tmp_path) in (await poold(None, "import", "ollama", tmp_path, code=2)).err
