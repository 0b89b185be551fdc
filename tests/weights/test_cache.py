"""Unfinished downloads and shared blobs, in caches that the real Hub library has made."""

import asyncio
import json
import sys

import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from poold.domain.failures import EngineFailure
from poold.models.spec import ModelSpec
from poold.weights.files import started_job
from poold.weights.references import references_in
from tests.support.stand_ins.hub import Hub
from tests.support.waiting import children_with, until
from tests.weights.reading import fetch_files

SPEC = ModelSpec(alias="m", model_name="org/open")
PRUNE = {"source": None, "revision": None, "keep": []}


@pytest.fixture
async def hub(aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    yield hub
    hub.may_finish.set()


async def scan(hub, **fields):
    job = {"caches": [hub.environ["HF_HUB_CACHE"]], "node": "n", "needs": {}, "removal": None, "down_to": None}
    async with started_job("cache", job | {"for_download": False} | fields, hub.environ) as output:
        return json.loads(await output.read())


def unfinished(folder):
    return [each for each in folder.rglob("*.incomplete") if each.exists() and each.stat().st_size > 1 << 20]


async def half_way(folder):
    async def has_begun():
        return bool(unfinished(folder))

    await until(has_begun)


@pytest.mark.parametrize("killed", [False, True])
async def test_a_download_that_is_cut_off_leaves_no_file_and_is_listed_as_incomplete(hub, tmp_path, killed):
    hub.may_finish.clear()
    download = asyncio.create_task(fetch_files(SPEC, hub.environ, print))
    await half_way(tmp_path)
    [job] = children_with("jobs.files")
    job.kill() if killed else download.cancel()
    with pytest.raises(EngineFailure if killed else asyncio.CancelledError):
        await download
    assert not unfinished(tmp_path)
    assert [each["incomplete"] for each in (await scan(hub))["held"]] == [True]

    hub.may_finish.set()
    await fetch_files(SPEC, hub.environ, print)
    assert [each["incomplete"] for each in (await scan(hub))["held"]] == [False]


async def test_prune_spares_a_running_download_and_removes_its_file_once_it_has_died(hub, tmp_path):
    await fetch_files(SPEC, hub.environ, print)
    hub.may_finish.clear()
    hub.files["other.bin"] = hub.WEIGHTS = b"x" * len(hub.WEIGHTS)
    by_hand = "import huggingface_hub as hub; hub.hf_hub_download('org/open', 'other.bin')"
    other = await asyncio.create_subprocess_exec(sys.executable, "-c", by_hand, env=hub.environ)
    try:
        await half_way(tmp_path)
        assert not (await scan(hub, removal=PRUNE))["removed"] and unfinished(tmp_path)
    finally:
        other.kill()
        await other.wait()
    assert (await scan(hub, removal=PRUNE, needs={"org/open": ["m"]}))["held"] and not unfinished(tmp_path)


@pytest.mark.parametrize("order", [{"removal": PRUNE}, {"down_to": 0}])
async def test_a_file_in_the_shared_store_is_kept_for_a_model_that_names_it(hub, tmp_path, order):
    await fetch_files(SPEC, hub.environ, print)
    [file] = tmp_path.rglob("model.safetensors")
    blob, cache = file.resolve(), hub.environ["HF_HUB_CACHE"]
    publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="a" * 64, cache_dir=cache, expected_size=len(hub.WEIGHTS)
    )
    assert blob.is_symlink()

    assert not (await scan(hub, needs={str(file): ["m"]}, **order))["removed"] and file.exists()
    assert (await scan(hub, **order))["removed"] and not list(tmp_path.rglob("a" * 64))


async def test_every_way_in_which_a_spec_leads_to_a_snapshot_keeps_it(hub, tmp_path):
    await fetch_files(SPEC, hub.environ, print)
    [file] = tmp_path.rglob("model.safetensors")
    snapshot, cache = file.parent, hub.environ["HF_HUB_CACHE"]
    (nested := tmp_path / "my models/chat/v1").mkdir(parents=True)
    (nested / "weights").symlink_to(file)
    (link := tmp_path / "my link").symlink_to(snapshot)
    server = {"engine": "command", "memory_gib": 0}
    leading = {
        "path": {"model_path": str(snapshot)},
        "link": {"model_path": str(link)},
        "nested": {"model_path": str(tmp_path / "my models")},
        "adapter": {"model_path": "/m", "loras": {"a": str(snapshot)}},
        "flag": {"model_path": "/m", "args": (f"--tokenizer={link}",)},
        "json": {"model_path": "/m", "args": ("--hf-overrides", json.dumps({"draft": str(link)}))},
        "env": {"model_path": "/m", "env": {"MODELS": f"/other:{snapshot}"}},
        "word": server | {"command": ("run", str(file))},
        "repository": server | {"command": ("run", str(snapshot.parent.parent))},
        "id": server | {"command": ("run", "-hf", "org/open:Q8_0")},
        "shell": server | {"command": ("sh", "-c", f"exec run -m '{link}' --port {{port}}")},
        "variable": server | {"command": ("sh", "-c", f"run $HF_HUB_CACHE/{file.relative_to(cache)}")},
    }
    others = {
        "cache": {"model_path": "/m", "env": {"HF_HUB_CACHE": cache, "HF_HOME": hub.environ["HF_HOME"]}},
        "neighbour": server | {"command": ("run", "org/open-more", "/" + "x" * 5000, "~nobody-here")},
    }
    needs = {}
    for alias, fields in (leading | others).items():
        for reference in references_in(ModelSpec(alias=alias, **fields)):
            needs.setdefault(reference, []).append(alias)
    assert [each["models"] for each in (await scan(hub, needs=needs, removal=PRUNE))["held"]] == [sorted(leading)]


@pytest.mark.parametrize("order", [{"removal": PRUNE}, {"down_to": 0}])
async def test_files_that_someone_else_wrote_edited_or_downloaded_stay(hub, tmp_path, order):
    hub.files |= {"chat_template.jinja": b"a", "theirs.json": b"[]", "other.gguf": b"another"}
    by_hand = "import huggingface_hub as h; [h.hf_hub_download('org/open', n) for n in ('theirs.json', 'other.gguf')]"
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", by_hand, env=hub.environ)).wait() == 0
    await fetch_files(SPEC, hub.environ, print)
    [snapshot] = tmp_path.glob("hf/hub/*/snapshots/*")
    (snapshot / "mine.jinja").write_text("written")
    (snapshot / "chat_template.jinja").write_text("edited through the link")
    (snapshot / "tokenizer.json").unlink()
    (snapshot / "tokenizer.json").write_text("replaced")

    assert len((await scan(hub, **order))["removed"]) == 1
    assert {each.name: each.read_text() for each in snapshot.iterdir()} == {
        "mine.jinja": "written",
        "chat_template.jinja": "edited through the link",
        "tokenizer.json": "replaced",
        "theirs.json": "[]",
        "other.gguf": "another",
    }
    assert sum(each.stat().st_size for each in tmp_path.glob("hf/hub/*/blobs/*")) < 100


async def test_the_limit_takes_last_what_a_model_would_download_again(hub, tmp_path):
    for name in ("org/open", "org/open-newer"):
        await fetch_files(ModelSpec(alias="m", model_name=name), hub.environ, print)
    found = await scan(hub, down_to=len(hub.WEIGHTS) * 1.5, last=["org/open"])
    assert [each["source"] for each in found["removed"]] == ["org/open-newer"]
    assert [each.name for each in tmp_path.glob("hf/hub/models--*")] == ["models--org--open"]
