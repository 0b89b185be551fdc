"""poold stops, dies and comes back."""

import asyncio
import json
import os
import signal
import socket

import pytest

from tests.support.pool import processes_in
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2], ids=["SIGKILL", "SIGUSR2"])
async def test_the_next_poold_adopts_every_engine_as_it_is(host, number):
    node = await host()
    for alias in ("awake", "light", "deep"):
        await node.register(alias, memory_gib=4)
    await node.post("/instances/start", {"alias": "direct", "fake": True}, role="worker")
    expected = (await node.chat("deep")).text
    await node.admin("light", "sleep", {"level": 1})
    await node.admin("deep", "sleep", {"level": 2})
    await node.register("loading", memory_gib=4, args=["--fake-start-s=3"], wait=False)
    await node.instance_when("direct", status="RUNNING")
    await node.instance_when("loading", pid=bool)
    await until(
        lambda: all(len(processes_in(pid)) == 2 for pid in node.recorded_pids()) and len(node.recorded_pids()) == 5
    )

    async def census():
        return {name: each["pid"] for name, each in (await node.get("/info", role="worker"))["instances"].items()}

    before = await census()
    assert await node.exit(number) == (0 if number is signal.SIGUSR2 else -number)
    await node.start()

    for alias, level in (("awake", 0), ("light", 1), ("deep", 2)):
        await node.instance_when(alias, sleep_level=level, detail=None)
    # A wake would make the start give way, so the model that is loading is asked first.
    assert {(await node.chat(alias)).text for alias in ("loading", *before)} == {expected}
    assert await census() == before


@pytest.mark.parametrize("during", ["falling asleep", "waking"])
async def test_a_transition_that_poold_dies_in_is_finished_by_the_next(host, during):
    node = await host()
    await node.register("m", memory_gib=20, args=["--fake-sleep-s=1", "--fake-reload-s=1"])
    expected, before = (await node.chat("m")).text, await node.instance("m")
    step = asyncio.create_task(node.admin("m", "sleep", {"level": 2}))
    if during == "waking":
        await step
        step = asyncio.create_task(node.chat("m"))
    await node.instance_when("m", detail=during)
    await until(lambda: node.records()[0]["phase"] == during.replace(" ", "_"))

    await node.restart(signal.SIGKILL)

    await asyncio.gather(step, return_exceptions=True)
    await node.instance_when("m", detail=None, level_name="ACTIVE" if during == "waking" else "SLEEP_2")
    assert (await node.chat("m")).text == expected
    assert (await node.instance("m"))["pid"] == before["pid"]


async def test_death_between_the_wake_and_the_reload_leaves_no_garbage(host):
    node = await host()
    await node.register("m", memory_gib=20)
    expected, before = (await node.chat("m")).text, await node.instance("m")
    await node.admin("m", "sleep", {"level": 2})
    await node.exit(signal.SIGUSR2)

    # The first step of a wake, as poold takes it: the record, then the call.
    [path] = (node.state_dir / "instances").glob("*.json")
    path.write_text(path.read_text().replace('"asleep"', '"waking"'))
    async with node.direct("POST", before["port"], "/wake_up?tags=weights") as reply:
        assert reply.status == 200
    await node.start()

    assert (await node.chat("m")).text == expected
    assert (await node.instance("m"))["pid"] == before["pid"]


async def test_an_engine_that_is_not_as_recorded_or_has_died_is_replaced_with_no_orphan(host):
    node = await host()
    slept, died = [(await node.register(alias, memory_gib=8))["instances"][0] for alias in ("slept", "died")]
    await node.exit(signal.SIGUSR2)
    async with node.direct("POST", slept["port"], "/sleep?level=2") as reply:
        assert reply.status == 200
    os.kill(died["pid"], signal.SIGKILL)
    await node.start()

    assert (await node.chat("slept")).text == (await node.chat("died")).text
    assert processes_in(slept["pid"]) == processes_in(died["pid"]) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
async def test_a_stop_finishes_requests_and_leaves_no_process(host, number):
    node = await host()
    busy = (await node.register("busy"))["instances"][0]
    await node.register("asleep")
    await node.admin("asleep", "sleep")
    await node.register("loading", args=["--fake-start-s=600"], wait=False)
    pids = await until(lambda: len(pids := node.recorded_pids()) == 3 and pids)
    stream = await node.stream("busy", fake={"hold_after": 2})

    node.process.send_signal(number)
    await until(lambda: "Stopping once" in node.log)
    await node.release(busy)

    assert ((await stream.rest()).done, stream.errors) == (True, [])
    assert await node.exit() == 0
    assert [pid for session in pids for pid in processes_in(session)] == []
    await node.start()
    assert (await node.chat("asleep")).text == stream.text


async def test_a_request_that_outlasts_the_drain_ends_with_an_explicit_error(host):
    node = await host(node={"drain_timeout_s": 0.2})
    await node.register("m")
    stream = await node.stream("m", fake={"hold_after": 2})
    plain = asyncio.create_task(node.chat("m", fake={"hold_after": 2}))
    await node.engine_when("m", held=2)

    assert await node.exit(signal.SIGTERM) == 0
    assert "drain_timeout_s" in (await stream.rest()).errors[0]["message"]
    assert (await plain).error == (503, "model_not_ready")


async def refusal(node):
    node.launch()
    assert await node.exit() == 2
    return node.log.splitlines()[-1]


async def test_a_second_poold_on_the_same_state_is_refused_and_touches_nothing(nodes):
    first = await nodes()
    pid = (await first.register("m"))["instances"][0]["pid"]
    message = await refusal(nodes.make(node={"state_dir": str(first.state_dir)}))
    assert f"another poold (pid {first.process.pid})" in message
    assert ((await first.chat("m")).status, (await first.instance("m"))["pid"]) == (200, pid)


async def test_a_busy_port_or_a_bad_config_exits_2_with_one_message(nodes):
    node = nodes.make()
    with socket.create_server(("127.0.0.1", node.config["worker"]["port"])):
        assert f"{node.config_file}: worker.port {node.config['worker']['port']} is in use" in await refusal(node)
    mistyped = nodes.make(router={"api_key": "x"})
    assert "Did you mean 'api_keys'?" in await refusal(mistyped)
    assert len(node.log.splitlines()) == len(mistyped.log.splitlines()) == 1
    assert "Did you mean 'worker'?" in await refusal(nodes.make(role="router,wroker"))


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda data: data[:50], "is damaged"),
        (lambda data: json.dumps(json.loads(data) | {"format": 2}), "newer poold"),
    ],
    ids=["damaged", "newer"],
)
async def test_a_record_that_cannot_be_read_is_refused_and_nothing_is_destroyed(nodes, damage, says):
    node = await nodes()
    pid = (await node.register("m"))["instances"][0]["pid"]
    await node.exit(signal.SIGUSR2)
    [path] = (node.state_dir / "instances").glob("*.json")
    whole = path.read_text()
    path.write_text(damage(whole))

    message = await refusal(node)
    assert (str(path) in message, says in message, path.read_text()) == (True, True, damage(whole))

    path.write_text(whole)
    await node.start()
    assert (await node.instance("m"))["pid"] == pid
