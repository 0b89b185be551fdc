"""`poold check`, `reload`, `doctor`, `stop-engines` and `store`."""

import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.commands import poold
from tests.support.etcd import EtcdCluster
from tests.support.pool import processes_in
from tests.support.waiting import alive, free_port, until

FAKE = {"fake": True}


def findings(outcome, verdict):
    found = [each for each in outcome.json["findings"] if each["verdict"] == verdict]
    assert verdict == "ok" or all(each["fix"] for each in found)
    return " ".join(f"{each['subject']}: {each['found']}" for each in found)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[router]\nprot = 1", "Did you mean 'port'?"),
        ("[router", "not valid TOML"),
        ('[node]\nhost = "0.0.0.0"', "router.api_keys"),
        ("[manager]\nport = 8000", "manager.port and router.port are both 8000"),
        ('[tls]\ncert = "no.pem"\nkey = "no.key"', "tls.cert"),
    ],
)
async def test_check_refuses_what_a_start_would(tmp_path, content, cause):
    (file := tmp_path / "poold.toml").write_text(content)

    refused = await poold(None, "check", file, code=2)

    assert cause in refused.err and str(file) in refused.err


async def test_check_touches_nothing(nodes):
    node = nodes.make(models={"m": FAKE})
    node.write_config()

    assert (await poold(node, "check", "--json")).json["models"] == ["m"]
    assert not node.state_dir.exists()


async def test_reload_reaches_a_lone_worker_whose_port_and_token_were_edited(nodes, tmp_path):
    head, worker = await nodes.cluster(1)

    worker.write_config(worker={"port": free_port(), "labels": {"rack": "b"}}, cluster={"token": "new"})
    reloaded = await poold(worker, "reload")

    assert reloaded.out.splitlines()[1:-1] == [
        "  changed: worker.labels",
        "  needs a restart: worker.port",
        "  needs a restart: cluster.token",
    ]

    async def labelled():
        return "rack=b" in (await poold(head, "workers")).out

    await until(labelled)
    worker.write_config(sleep={"level1": 1})
    assert "Nothing was changed" in (await poold(worker, "reload", code=2)).err
    assert (await poold(head, "reload", "--url", head.url(), "--json")).json["node_id"] == "head"
    await head.exit(signal.SIGKILL)
    assert "No poold is running" in (await poold(head, "reload", code=3)).err
    del worker.config["sleep"]
    worker.write_config(models={"m": FAKE})
    assert "keeps trying" in (await poold(worker, "reload", code=5)).err


async def test_restart_takes_up_a_new_port_but_not_a_bad_config(nodes):
    node = await nodes(models={"m": FAKE})
    [before] = (await node.running("m"))["instances"]
    old_port = node.config["router"]["port"]

    node.write_config(sleep={"mistyped": 1})
    assert "was not restarted" in (await poold(node, "restart", code=2)).err
    del node.config["sleep"]
    node.write_config(cluster={"managers": [node.url("manager"), f"127.0.0.1:{free_port()}"]})
    assert "Set manager.etcd" in (await poold(node, "restart", code=2)).err
    node.write_config(router={"port": free_port()}, cluster={"managers": []})
    await poold(node, "restart")

    assert (await node.chat("m")).text and (await node.instance("m"))["pid"] == before["pid"]
    socket.create_server(("127.0.0.1", old_port)).close()
    await poold(node, "models", "stop", "m")
    await until(lambda: not Path(f"/proc/{before['pid']}").exists())

    with socket.create_server(("127.0.0.1", old_port)):
        node.write_config(router={"port": old_port})
        failed = await poold(node, "restart", code=1)
        assert "the old one serves on" in failed.err and f"router.port {old_port} is in use" in failed.err
    assert (await node.get("/health", role="worker")).status == 200


async def test_reload_works_in_a_deep_state_folder(nodes, tmp_path):
    node = await nodes(node={"state_dir": str(deep := tmp_path / ("d" * 200))})

    assert "Nothing differs" in (await poold(node, "reload")).out
    assert (deep / "control.sock").stat().st_mode & 0o777 == 0o600


async def test_doctor_names_each_problem_with_its_fix(nodes, tmp_path):
    (tmp_path / "a-file").touch()
    node = nodes.make(
        node={"state_dir": str(tmp_path / "a-file/state")},
        vllm={"python": sys.executable, "runtimes": {"old": {"command": ["no-such-program"]}}},
        cluster={"managers": [f"127.0.0.1:{free_port()}"]},
    )
    node.write_config()

    with socket.create_server(("127.0.0.1", node.config["router"]["port"])):
        problems = findings(await poold(node, "doctor", "--json", code=1), "problem")

    for expected in ("router.port", "cannot write to", "no-such-program", "connection refused"):
        assert expected in problems
    node.write_config(router={"prot": 1})
    assert "Did you mean" in (await poold(node, "doctor", code=1)).out


async def test_doctor_blames_another_config_only_for_a_port_that_is_taken(nodes):
    node = await nodes()
    node.write_config(node={"insecure": True}, router={"host": "192.0.2.1"})

    [ports] = [
        each
        for each in (await poold(node, "doctor", "--json", code=1)).json["findings"]
        if (each["subject"], each["verdict"]) == ("ports", "problem")
    ]

    assert "not an address of this host" in ports["found"] and "--config" not in ports["fix"]


@pytest.mark.slow
async def test_doctor_says_whether_etcd_answers_and_who_leads(nodes, tmp_path):
    async with EtcdCluster(tmp_path, members=1) as etcd:
        node = await nodes(role="router,manager", manager={"etcd": etcd.endpoints})

        async def led():
            return (await node.get("/admin/models")).status == 200

        await until(led)
        doctor = ("doctor", "--role=router,manager", "--json")
        assert f"{node.url('manager')} leads" in findings(await poold(node, *doctor), "ok")

    assert "etcd: " in findings(await poold(node, *doctor, code=1), "problem")


async def test_doctor_passes_a_sound_running_host_with_the_daemons_key_and_cache(nodes, tmp_path):
    site = tmp_path / "site"
    for name, content in (("vllm/__init__.py", ""), ("vllm-9.9.dist-info/METADATA", "Name: vllm\nVersion: 9.9\n")):
        (site / name).parent.mkdir(parents=True)
        (site / name).write_text(content)
    only_the_daemons = {"POOLD_ADMIN_KEY": "secret", "HF_HUB_CACHE": str(tmp_path / "its-cache")}
    node = await nodes(env=only_the_daemons, worker={"simulated_gpus": [24]}, vllm={"python": sys.executable})

    examined = await poold(node, "doctor", "--json", env={"PYTHONPATH": str(site)})

    sound = findings(examined, "ok")
    assert "its-cache" in sound + findings(examined, "warning")
    for expected in (f"pid {node.process.pid}", "vLLM: 9.9", f"the worker {node.name} at", "1 simulated"):
        assert expected in sound


async def test_stop_engines_ends_what_a_dead_poold_left(nodes):
    loading = FAKE | {"args": ["--fake-start-s", "600"]}
    node = await nodes(models={"up": FAKE, "loading": loading})
    await node.running("up")
    await node.instance_when("loading", pid=bool)
    pids = node.recorded_pids()

    assert "another poold" in (await poold(node, "stop-engines", code=2)).err
    await node.exit(signal.SIGKILL)
    assert len(pids) == 2 and all(map(alive, pids))
    node.config_file.write_text("[broken")
    stopped = await poold(node, "stop-engines", "--json", env={"STATE_DIRECTORY": str(node.state_dir)})

    assert sorted(stopped.json["stopped"]) == ["loading", "up"]
    assert not any(map(processes_in, pids))
    await node.start()
    assert (await node.chat("up")).text


@pytest.mark.slow
async def test_a_store_is_copied_to_etcd_and_no_engine_restarts(nodes, tmp_path):
    node = await nodes()
    [before] = (await node.register("m"))["instances"]
    assert "manager.etcd is empty" in (await poold(node, "store", "copy-to-etcd", code=2)).err

    async with EtcdCluster(tmp_path, members=1) as etcd:
        node.write_config(manager={"etcd": etcd.endpoints})
        assert "another poold" in (await poold(node, "store", "copy-to-etcd", code=2)).err
        await node.exit(signal.SIGUSR2)
        await poold(node, "store", "copy-to-etcd")
        await node.start()

        model = await node.model_when("m", lambda model: model["sources"] == ["the API"] and model["instances"])
        assert [each["pid"] for each in model["instances"]] == [before["pid"]]
