"""`poold restart` on real daemons: nobody waits for it, and nothing in flight is lost to it."""

import asyncio
import os
import signal
import socket

import psutil
import pytest

from tests.support.commands import poold
from tests.support.pool import ROOT, processes_in
from tests.support.waiting import alive, until

pytestmark = pytest.mark.slow

FAKE = {"fake": True}
LONG = {"max_tokens": 30, "fake": {"hold_after": 1}}


def draining(node):
    return list(node.state_dir.glob("draining-*.sock"))


async def usage(node):
    rows = (await node.get("/admin/usage"))["usage"]
    return sum(row["requests"] for row in rows), sum(row["completion_tokens"] for row in rows)


async def test_requests_outlast_restarts_and_keep_their_engine_awake_and_are_counted_once(nodes):
    models = {alias: FAKE | {"memory_gib": 16} for alias in ("m", "rival")}
    node = await nodes(
        node={"drain_timeout_s": 0.1}, worker={"simulated_gpus": [24]}, sleep={"min_awake_s": 0}, models=models
    )
    await node.running("rival")
    expected = (await node.chat("m", max_tokens=30)).text
    instance = await node.instance("m")
    first = await node.stream("m", **LONG)
    await poold(node, "restart")
    second = asyncio.create_task(node.chat("m", **LONG))
    await node.instance_when("m", inflight_requests=2)
    # This one has no slot, so each old daemon passes it on.
    waiting = asyncio.create_task(node.chat("rival", max_tokens=30))
    await node.instance_when("rival", queued_requests=1)
    await poold(node, "restart")
    await poold(node, "restart")

    await node.instance_when("rival", queued_requests=1)
    await node.instance_when("m", inflight_requests=2, sleep_level=0, pid=instance["pid"])
    await node.release(instance)
    assert (await first.rest()).text == (await second).text == expected and first.done
    assert (await waiting).text
    await node.instance_when("m", inflight_requests=0, sleep_level=1)

    await until(lambda: not draining(node))
    assert await usage(node) == (4, 120)
    assert int((node.state_dir / "poold.pid").read_text()) == node.process.pid
    assert node.violations() == ""
    daemon, engines = node.daemon_pid(), node.recorded_pids()
    assert await node.exit(signal.SIGTERM) == 0
    assert not alive(daemon) and not any(map(processes_in, engines))


async def test_a_remote_worker_restarts_under_requests_that_outlast_the_routers_probes(nodes):
    head, worker = await nodes.cluster(1, router={"probe_timeout_s": 1})
    await head.register("m")
    whole = asyncio.create_task(head.chat("m", **LONG))
    stream = await head.stream("m", path="/v1/messages", **LONG)
    await worker.instance_when("m", inflight_requests=2)

    await poold(worker, "restart")
    assert (await head.chat("m", max_tokens=30, fake={"first_token_ms": 2500})).text
    await worker.instance_when("m", inflight_requests=2)
    await worker.release("m")

    assert (await whole).text and (await stream.rest()).events[-1]["type"] == "message_stop"
    assert await usage(head) == (3, 90)
    assert "does not answer" not in head.log and await head.events("removed", "worker_lost") == []


async def test_a_stopping_worker_answers_probes_on_a_socket_that_systemd_holds(nodes):
    head = await nodes("head", role="router,manager", router={"probe_timeout_s": 1})
    worker = nodes.make("w", role="worker", cluster={"managers": [head.url("manager")]})
    with socket.create_server(("127.0.0.1", worker.config["worker"]["port"])) as held:
        worker.pass_fds, worker.env["LISTEN_FDS"] = [held.fileno()], "1"
        worker.command = ["bash", "-c", f'LISTEN_PID=$$ exec "$@" 3<&{held.fileno()}', "-", *worker.command]
        await worker.start()
        await head.register("m")
        whole = asyncio.create_task(head.chat("m", fake={"first_token_ms": 4000}))
        await worker.instance_when("m", inflight_requests=1)

        assert await worker.exit(signal.SIGUSR2) == 0
        assert (await whole).text and "does not answer" not in head.log


@pytest.mark.parametrize("fails", ["at its import", "after it has the state folder"])
async def test_if_the_new_daemon_cannot_start_the_old_one_serves_on(nodes, tmp_path, fails):
    (site := tmp_path / "site").mkdir()
    node = await nodes(env={"PYTHONPATH": f"{site}:{ROOT}"}, models={"m": FAKE})
    stream = await node.stream("m", **LONG)
    instance = await node.instance("m")
    if fails == "at its import":
        (broken := site / "sitecustomize.py").write_text("import os; os._exit(1)")
    else:
        (broken := site / "sitecustomize.py").write_text(
            "from poold.domain.errors import StartupError\n"
            "from poold.router.router import Router\n"
            "async def start(self): raise StartupError('A new fault.')\n"
            "Router.start = start\n"
        )

    failed = await poold(node, "restart", code=1)
    broken.unlink()

    assert "the old one serves on" in failed.err and ("A new fault." in failed.err) == (fails != "at its import")
    assert node.daemon_pid() == node.process.pid
    assert (await node.chat("m", max_tokens=30)).text
    await node.register("added")
    await node.instance_when("m", inflight_requests=1, pid=instance["pid"])
    await poold(node, "restart")
    await node.release(instance)
    assert (await stream.rest()).done and not stream.errors
    await until(lambda: not draining(node))
    assert await usage(node) == (2, 60)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGKILL], ids=lambda number: number.name)
async def test_signals_to_the_first_pid_keep_their_meanings(nodes, number):
    node = await nodes(node={"drain_timeout_s": 0.3}, models={"m": FAKE})
    stream = await node.stream("m", **LONG)
    [engine] = node.recorded_pids()
    await poold(node, "restart")
    daemon = node.daemon_pid()
    node.write_config(worker={"labels": {"rack": "b"}})
    node.process.send_signal(signal.SIGHUP)
    await until(lambda: "Changed: worker.labels" in node.log)

    assert await node.exit(number) == (-number if number is signal.SIGKILL else 0)

    await until(lambda: not alive(daemon))
    assert bool(processes_in(engine)) == (number is not signal.SIGTERM)
    if number is signal.SIGKILL:
        stream.close()
        await node.start()
        assert (await node.chat("m")).text and (await node.instance("m"))["pid"] == engine
        assert not draining(node)
    else:
        assert "drain_timeout_s" in (await stream.rest()).errors[0]["message"]


async def test_the_first_process_ends_when_the_present_daemon_dies(nodes):
    node = await nodes()
    await poold(node, "restart")
    os.kill(node.daemon_pid(), signal.SIGKILL)
    assert await node.exit() == 1


async def test_sigterm_during_a_restart_stops_poold_and_its_engines(nodes, tmp_path):
    (site := tmp_path / "site").mkdir()
    node = await nodes(env={"PYTHONPATH": f"{site}:{ROOT}"}, models={"m": FAKE})
    pid = (await node.running("m"))["instances"][0]["pid"]
    started = tmp_path / "started"
    (site / "sitecustomize.py").write_text(f"import os, signal; open({str(started)!r}, 'w').write(str(os.getpid()))\n")
    with (site / "sitecustomize.py").open("a") as file:
        file.write("signal.pause()")

    restarting = asyncio.create_task(poold(node, "restart", code=1))
    successor = int(await until(lambda: started.exists() and started.read_text()))

    assert await node.exit(signal.SIGTERM) == 0 and not processes_in(pid) and not alive(successor)
    await restarting


async def test_an_upload_and_an_admins_wait_cross_the_restart_and_so_does_a_new_host_on_the_same_port(nodes):
    node = await nodes(node={"insecure": True}, models={"m": FAKE})
    stream = await node.stream("m", **LONG)
    instance, go_on = await node.instance("m"), asyncio.Event()

    async def slow_body():
        yield b'{"model": "m", '
        await go_on.wait()
        yield b'"prompt": "Hi"}'

    uploading = asyncio.create_task(node.post("/v1/completions", data=slow_body()))
    sleeping = asyncio.create_task(node.admin("m", "sleep"))
    await until(lambda: _holds(node, "m"))
    node.write_config(router={"host": "0.0.0.0"})
    await poold(node, "restart")

    listening = {each.laddr for each in psutil.Process(node.daemon_pid()).net_connections() if each.status == "LISTEN"}
    assert ("0.0.0.0", node.config["router"]["port"]) in listening
    await node.release(instance)
    assert (await stream.rest()).done and (await sleeping)["level"] == 1
    go_on.set()
    assert (await uploading).text


async def _holds(node, alias):
    return (await node.instance(alias))["holdup"]
