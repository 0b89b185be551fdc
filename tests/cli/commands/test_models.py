"""`poold models`, `plan`, `status`, `logs` and `events` against a real daemon."""

import json
import signal

import pytest

from poold.cli.fields import fields_from, spec_from
from poold.domain.errors import PoolError
from tests.support.commands import poold, running
from tests.support.stand_ins.hub import Hub
from tests.support.waiting import alive, until

GPUS = {"simulated_gpus": [24, 24]}
HOSTILE = "[/bold] [red]x[/red] :smile: \x1b]0;title\x07\x1b[2J"


def test_values_are_read_by_their_fields_type():
    assignments = ["fake_response=12", "min-replicas=2", "gpu_id=0,1", "fallbacks=a,b", "args=--x 'a b'", "env.N=1=2"]
    assert fields_from([*assignments, "sleep.min_awake_s=0.5", "always_on=true"]) == {
        "fake_response": "12",
        "min_replicas": 2,
        "gpu_id": "0,1",
        "fallbacks": ["a", "b"],
        "args": ["--x", "a b"],
        "env": {"N": "1=2"},
        "sleep": {"min_awake_s": 0.5},
        "always_on": True,
    }


def test_a_source_is_a_hub_id_or_a_path(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")

    hub, local = (spec_from(source, [], ["HF_TOKEN"], None) for source in ("org/name", "mine"))

    assert (hub.alias, hub.model_name, hub.env) == ("org/name", "org/name", {"HF_TOKEN": "hf_secret"})
    assert (local.alias, local.model_path) == ("mine", str(tmp_path / "mine"))


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("capasity=1", "Did you mean 'capacity'?"),
        ("capacity=many", "must be a whole number"),
        ("memory_gib=NaN", "must be a number"),
        ("capacity", "is not FIELD=VALUE"),
        ("capacity.x=1", "is no entry of a table"),
        ("args=--x 'open", "cannot be split"),
    ],
)
def test_a_bad_assignment_names_its_cause(assignment, cause):
    with pytest.raises(PoolError, match=cause):
        spec_from("org/name", [assignment], [], None)


async def test_a_models_whole_life(nodes):
    node = await nodes(worker=GPUS)
    alias = "org/name:v1"

    async def pid():
        [instance] = (await node.model(alias))["instances"]
        return instance["pid"]

    added = await poold(
        node, "models", "add", alias, "--fake", "--gpu", "1", "--memory-gib", "12", "env.A=a", "env.B=b"
    )
    assert added.out == f"{alias} is ready on {node.name} GPU 1 (awake).\n"
    assert (await poold(node, "models")).row(alias) == [alias, "RUNNING", "awake", node.name, "GPU", "1", "0", "0"]
    assert (await poold(node, "status")).row("GPU") == ["GPU", "1", "█" * 12 + "·" * 12, "12.0", "/", "24.0"]
    first = await pid()

    await poold(node, "models", "set", alias, "capacity=7", "sleep.min_awake_s=1")
    assert (await pid(), (await node.model(alias))["capacity"]) == (first, 7)
    await poold(node, "models", "set", alias, "fake_response=new", "env.FAKE_C=c", "--unset", "env.A")
    assert (await node.chat(alias)).text == "new" and not alive(first)
    assert set((await node.model(alias))["env"]) == {"B", "FAKE_C"}
    await poold(node, "models", "set", alias, "--unset", "capacity", "--unset", "sleep.min_awake_s")
    shown = (await poold(node, "models", "show", alias, "--json")).json
    assert (shown["capacity"], shown["sleep"]["min_awake_s"]) == (256, None)

    await poold(node, "models", "sleep", alias, "--level", "2")
    status = await poold(node, "status")
    assert status.row(alias)[2:4] == ["sleep", "2"] and status.row("GPU")[2].startswith("▓")
    await poold(node, "models", "wake", alias)
    assert (await node.engine(alias))["level"] == 0

    second = await pid()
    await poold(node, "models", "restart", alias)
    third = await pid()
    assert not alive(second) and alive(third)

    await poold(node, "models", "stop", alias)
    await until(lambda: not alive(third))
    assert "GPU 0 (awake)" in (await poold(node, "models", "load", alias, "--gpu", "0")).out
    await poold(node, "models", "rm", alias)
    assert (await node.chat(alias)).error == (404, "model_not_found")


async def test_a_pending_model_says_why(nodes):
    node = await nodes(worker=GPUS)

    added = await poold(node, "models", "add", "m", "--fake", "labels.rack=a", code=5)

    assert "lacks the label rack" in added.err and "poold plan m" in added.err
    assert "lacks the label rack" in (await poold(node, "status")).out
    assert "lacks the label rack" in " ".join((await poold(node, "plan", "m", code=1)).row(node.name))
    assert (await poold(node, "plan", "other", "--fake", "--memory-gib", "8", "--json")).json["fits"]
    assert "500" in (await poold(node, "models", "add", "huge", "--fake", "--memory-gib", "500", code=1)).err
    assert [model["alias"] for model in (await poold(node, "models", "--json")).json["models"]] == ["m"]
    assert "is ready" in (await poold(node, "models", "set", "m", "--unset", "labels.rack")).out
    assert "has no runtime 'next'" in (await poold(node, "models", "set", "m", "runtime=next", code=5)).err


async def test_a_crash_is_explained_in_plain_text_and_can_be_mended(nodes):
    node = await nodes(worker={"crash_limit": 2})
    flags = json.dumps(["--fake-fail-start", f"RuntimeError: {HOSTILE}"])

    added = await poold(node, "models", "add", "m", "--fake", f"args={flags}", code=1)
    outputs = [added.err, (await poold(node, "logs", "m")).out, (await poold(node, "models", "show", "m")).out]

    for output in outputs:
        assert "[/bold] [red]x[/red] :smile:" in output and "\x1b" not in output and "\x07" not in output
    assert "given up" in (await poold(node, "events", "--model", "m", "-n", "1")).out
    assert not (await poold(node, "events", "--model", "other")).out
    assert "poold logs m" in (await poold(node, "status")).out
    await poold(node, "models", "load", "m", code=1)
    assert "is ready" in (await poold(node, "models", "set", "m", "--unset", "args")).out

    failed = await poold(node, "models", "set", "m", f"args={flags}", code=1)
    assert "serve on" in failed.err and (await node.chat("m")).text


async def test_waiting_shows_progress_and_can_be_cut_short(nodes):
    node = await nodes()

    with running(node, "models", "add", "slow", "--fake", "--args", "--fake-start-s 600") as adding:
        await adding.shows(f"slow: loading on {node.name}")
        assert await adding.exit(signal.SIGINT) == 130

    assert "carries on" in (await poold(node, "models", "load", "slow", "--timeout", "0.1", code=5)).err
    assert (await poold(node, "models", "load", "slow", "--no-wait", "--json")).json["status"] == "STARTING"


@pytest.mark.slow
async def test_following_goes_on_through_a_restart(nodes):
    node = await nodes()
    terminal = {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}

    with running(node, "events", "-f", "--json") as events, running(node, "status", "--watch", env=terminal) as status:
        await events.shows("worker_joined")
        await status.shows("No models")
        await node.exit(signal.SIGUSR2)
        await events.shows("Still trying")
        await status.shows("cannot be reached")
        await node.start()
        await node.register("newcomer")
        await events.shows("started newcomer")
        await status.shows("newcomer")
        assert [await each.exit(signal.SIGINT) for each in (events, status)] == [130, 130]

    assert events.output.count("started newcomer") == 1
    assert status.output.endswith(("\x1b[?1049l", "\x1b[?25h")), "the terminal is given back"


async def test_lack_of_room_does_not_hide_why_a_model_failed(nodes):
    node = await nodes(worker={"simulated_gpus": [24], "crash_limit": 1})
    await poold(node, "models", "add", "m", "--fake", "memory_gib=20", "args=--fake-fail-start Broken", code=1)
    cause = (await node.instance("m"))["error"]

    node.write_config(worker={"reserve_gib": 10})
    await poold(node, "reload")

    assert (await node.instance("m"))["error"] == cause


async def test_the_plan_of_a_gated_model_uses_the_token_that_the_pool_has(nodes, aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    node = await nodes(env=hub.environ, worker={"simulated_gpus": [24]})
    gated = {"model_name": "org/gated", "env": {"HF_TOKEN": hub.TOKEN}}
    await node.register("m", fake=False, wait=False, min_replicas=0, **gated)

    assert (await poold(node, "plan", "m", "--json")).json["facts"]["weights_bytes"] == len(hub.WEIGHTS)


async def test_a_move_that_cannot_happen_is_not_reported_as_done(nodes):
    node = await nodes()
    await node.register("m")

    assert "is not the worker_id 'absent'" in (await poold(node, "models", "set", "m", "worker_id=absent", code=5)).err
    assert "is ready" in (await poold(node, "models", "set", "m", "--unset", "worker_id")).out
