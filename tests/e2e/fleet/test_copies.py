"""Hosts take weights from each other. Each has a cache of its own."""

import asyncio
import hashlib
import re
import signal

import pytest

from tests.support.commands import poold
from tests.support.programs import program
from tests.support.stand_ins.hub import COMMIT
from tests.support.stand_ins.models.tiny_gguf import write_model
from tests.support.waiting import until

pytestmark = pytest.mark.slow
WEIGHTS = "model.safetensors"


@pytest.fixture
def pool(nodes, hub_host):
    """A head, and workers by name. Those in `offline` may not ask the Hub."""

    async def start(names, offline="", **more):
        cluster = {"token": nodes.TOKEN}
        head = await nodes("head", role="router,manager", cluster=cluster)

        def worker(name):
            tables = hub_host(name) | more | {"cluster": cluster | {"managers": [head.url("manager")]}}
            tables["env"] |= {"HF_HUB_OFFLINE": str(int(name in offline)), "HOME": str(nodes.folder / name)}
            return nodes(name, role="worker", **tables)

        workers = await asyncio.gather(*map(worker, names))

        async def joined():
            return len((await head.get("/admin/workers"))["workers"]) == len(names)

        await until(joined)
        return head, *workers

    return start


async def shows(head, pattern):
    async def found():
        rows = (await head.get("/admin/weights"))["weights"]
        return next(filter(None, (re.search(pattern, each["progress"] or "") for each in rows)), None)

    return await until(found)


def in_cache(folder, name="open"):
    return folder / f"models--org--{name}/snapshots/{COMMIT}/{WEIGHTS}"


async def test_hosts_that_want_a_model_at_once_download_it_once(pool, hub, tmp_path):
    head, a, *_ = await pool("abcd")
    hub.lists_hashes = True
    hub.may_finish.clear()
    await poold(head, "weights", "pull", "org/open", "--no-wait")
    await shows(head, "waiting for . to download")
    hub.may_finish.set()
    await poold(head, "weights", "pull", "org/open")
    assert hub.downloaded.count(WEIGHTS) == 1
    assert all(in_cache(tmp_path / name).read_bytes() == hub.WEIGHTS for name in "abcd")

    # Neither what merely lies in the cache, nor any path, nor anything to a stranger.
    in_cache(tmp_path / "a").parents[2].rename(tmp_path / "a/models--org--private")
    for source in ("org/private", str(in_cache(tmp_path / "a", "private").parent)):
        assert not (await a.post("/weights/offer", {"source": source}, role="worker"))["files"]
    async with a.session.get(f"{a.url('worker')}/weights/files/{hashlib.sha256(hub.WEIGHTS).hexdigest()}") as reply:
        assert reply.status == 401

    # A copy counts as a download, so poold may remove it.
    await poold(head, "weights", "prune")
    assert not list(tmp_path.glob("[bcd]/models--*/blobs/*"))


async def test_a_copy_resumes_and_a_damaged_one_is_never_used(pool, hub, tmp_path):
    # The rest of a copy must not fit into the sockets' buffers, or it would outlive its sender.
    hub.WEIGHTS = bytes(64 << 20)
    hub.files = hub.files | {WEIGHTS: hub.WEIGHTS}
    head, a, b, c = await pool("abc", offline="b")
    spec = {"model_name": "org/gated", "env": {"HF_TOKEN": hub.TOKEN}, "min_replicas": 0}
    await head.register("m", fake=False, wait=False, **spec)
    await poold(head, "weights", "pull", "m", "--worker", "a")
    blob = in_cache(tmp_path / "a", "gated").resolve()
    blob.write_bytes(hub.WEIGHTS[:-1] + b"x")
    failure = await poold(head, "weights", "pull", "m", "--worker", "b", code=1)
    assert "from a does not match its hash" in " ".join(failure.err.split())
    assert not in_cache(tmp_path / "b", "gated").exists()
    await poold(head, "weights", "pull", "m", "--worker", "c")
    assert in_cache(tmp_path / "c", "gated").read_bytes() == hub.WEIGHTS
    await c.exit(signal.SIGKILL)

    blob.write_bytes(hub.WEIGHTS)
    b.write_config(worker={"copy_mb_per_s": 2, "weights_limit_gib": 0.01})
    await poold(b, "reload")
    assert "weights_limit_gib allows" in (await poold(head, "weights", "pull", "m", "--worker", "b", code=1)).err
    b.write_config(worker={"weights_limit_gib": 1})
    await poold(b, "reload")
    await poold(head, "weights", "pull", "m", "--worker", "b", "--no-wait")
    await shows(head, r"copying from a: [1-9]\d?%")
    await poold(head, "weights", "rm", "org/gated", "--worker", "b", code=1)
    await a.exit(signal.SIGKILL)
    b.write_config(worker={"copy_mb_per_s": 1000})
    await poold(b, "reload")
    await shows(head, "waiting to resume")
    # If b asked for the beginning again, it would get damage.
    blob.write_bytes(b"x" + hub.WEIGHTS[1:])
    await a.start()
    await poold(head, "weights", "pull", "m", "--worker", "b")
    assert in_cache(tmp_path / "b", "gated").read_bytes() == hub.WEIGHTS


async def test_files_that_the_hub_does_not_list_are_not_copied(pool, hub, tmp_path):
    head, _, b = await pool("ab")
    hub.lists_hashes = True
    await poold(head, "weights", "pull", "org/open", "--worker", "a")
    # The blob is named by its own hash, so only the Hub can tell that it is the wrong one.
    link = in_cache(tmp_path / "a").with_name("tokenizer.json")
    (blob := link.resolve().with_name(hashlib.sha256(b"[]").hexdigest())).write_bytes(b"[]")
    link.unlink()
    link.symlink_to(blob)
    await poold(head, "weights", "pull", "org/open", "--worker", "b")
    assert in_cache(tmp_path / "b").with_name("tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert "tokenizer.json on a is not the file that Hugging Face has" in b.log


async def test_an_offline_host_is_left_or_served_by_its_neighbour(pool, hub, tmp_path):
    server = program("llama-server", "run scripts/install-llama-cpp")
    head, *_ = await pool("ab", offline="a", llamacpp={"command": [server, "--threads", "1"]})
    hub.files = {"tiny-Q8_0.gguf": write_model(tmp_path / "tiny.gguf").read_bytes()}
    spec = {"fake": False, "wait": False, "model_name": "org/open:Q8_0", "max_model_len": 256}
    await head.register("pinned", worker_id="a", **spec)
    assert "No other host offers it" in (await head.model_when("pinned", lambda model: model["error"]))["error"]
    await head.register("free", **spec | {"model_name": "org/open-other:Q8_0"}, worker_id=None)
    await head.register("second", **spec, worker_id="b")
    assert [each["worker_id"] for each in (await head.running("free"))["instances"]] == ["b"]
    await head.running("pinned")
    assert (await head.chat("pinned", max_tokens=3)).text


async def test_a_model_at_a_path_is_copied_on_request(pool, tmp_path):
    head, *_ = await pool("abc")
    files = {"config.json": b"{}", WEIGHTS: b"weights" * 1000, "more/same.bin": b"", "more/too.bin": b""}
    for name, data in (files | {".env": b"secret"}).items():
        (path := tmp_path / "a/my model" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    (theirs := tmp_path / "c/my model/config.json").parent.mkdir(parents=True)
    theirs.write_text("{ half")
    await head.register("m", model_path="~/my model", worker_id="b", memory_gib=1, wait=False)
    await head.model_when("m", lambda model: model["status"] == "ERROR")
    await poold(head, "weights", "pull", "m")
    await head.running("m")
    copied = (each for each in (tmp_path / "b").rglob("*") if each.is_file() and "my model" in str(each))
    assert {str(each.relative_to(tmp_path / "b/my model")): each.read_bytes() for each in copied} == files
    assert "overwrites nothing" in (await poold(head, "weights", "pull", "m", "--worker", "c", code=1)).err
    assert theirs.read_text() == "{ half"


async def test_an_adapter_from_the_hub_comes_with_its_model(pool, hub, tmp_path):
    head, *_ = await pool("ab", offline="b")
    hub.files["adapter_config.json"] = b'{"r": 8, "peft_type": "LORA"}'
    await asyncio.gather(
        *(poold(head, "weights", "pull", name, "--worker", "a") for name in ("org/open", "org/open-lora"))
    )
    await head.register("m", fake=False, model_name="org/open", loras={"tuned": "org/open-lora"}, worker_id="b")
    assert in_cache(tmp_path / "b", "open-lora").with_name("adapter_config.json").exists()
