"""An upgrade in place, from the first release to this code and back."""

import asyncio
import shutil
import signal
import sys

from tests.support.pool import ROOT

# The fields that the first release does not show, with their defaults.
ADDED = {"kv_cache_tokens": None, "tool_parser": "auto", "reasoning_parser": "none", "warnings": []}
ADDED |= dict.fromkeys("image sleep_call wake_call url api_key served_name description spill_after_s".split())  # noqa: SIM905
ADDED |= {"command": [], "stop_command": [], "paths": [], "aliases": [], "health_path": "/health"}
ADDED |= {"capabilities": [], "fit_max_tokens": None, "price": None}
ADDED |= {"revision": None, "hosts": 1, "awake_hours": [], "timezone": None}
ADDED |= {"version": 1, "is_on_trial": False, "rolled_back": None}
ADDED |= {"defaults": {}, "overrides": {}}


async def stored_state(node):
    models = (await node.get("/admin/models"))["models"]
    kept = ("id", "pid", "sleep_level", "launch_hash", "spec_hash", "allocation", "loras")
    for model in models:
        model["instances"] = [{name: each[name] for name in kept} for each in model["instances"]]
        assert {name: model.pop(name, default) for name, default in ADDED.items()} == ADDED
        for name in ("max_requests", "cache_bytes"):
            assert not any(each["allocation"].pop(name, None) for each in model["instances"])
    state = {name: (await node.get(f"/admin/{name}"))[name] for name in ("keys", "splits", "usage")}
    defaults = {"keys": {"team": None, "budget": None}, "splits": {}, "usage": {"team": None, "cost": 0}}
    return {"models": models} | {name: [defaults[name] | row for row in rows] for name, rows in state.items()}


def install(source, site):
    shutil.rmtree(site / "poold", ignore_errors=True)
    shutil.copytree(source / "poold", site / "poold")


async def restart(node):
    command = [sys.executable, "-m", "poold", "restart", f"--config={node.config_file}"]
    assert await (await asyncio.create_subprocess_exec(*command, cwd=ROOT)).wait() == 0


async def test_an_upgrade_and_a_rollback_keep_every_engine_and_all_state(nodes, released, tmp_path):
    install(released, site := tmp_path / "site")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    node = await nodes(
        env={"PYTHONPATH": str(site)},
        router={"admin_key": "admin"},
        worker={"simulated_gpus": [24, 24]},
        models={
            "filed": {"fake": True, "memory_gib": 4, "loras": {"tuned": "org/tuned"}, "env": {"A": "secret-value"}}
        },
    )
    assert (await node.get("/features", role="manager")).status == 404
    await node.running("filed")
    await node.register("asleep", memory_gib=4, gpu_id="0,1", args=["--seed", "1"])
    await node.register("gguf", engine="llamacpp", memory_gib=1, gpu_layers=3)
    await node.register("cold", model_path=str(folder), memory_gib=1)
    await node.register("stopped", min_replicas=0, wait=False)
    await node.admin("stopped", "stop")
    await node.call("PUT", "/admin/splits/mix", {"targets": {"filed": 1}})
    key = {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': 'team', 'rpm': 600}))['key']}"}
    names = ("filed", "tuned", "mix", "gguf", "cold", "asleep")
    answers = [(await node.chat(name, headers=key)).text for name in names]
    await node.admin("cold", "sleep", {"level": 3})

    # Until it restarts, the old daemon starts its child processes from the new files, by their old names.
    install(ROOT, site)
    assert (await node.chat("cold", headers=key)).status == 200

    for source, features in ((ROOT, 200), (released, 404)):
        await node.admin("asleep", "sleep")
        before = await stored_state(node)
        install(source, site)
        # The first release knows nothing of a handover, so the way back to it is a stop and a start.
        await (restart(node) if source is ROOT else node.restart(signal.SIGUSR2))

        assert (await node.get("/features", role="manager")).status == features
        assert await stored_state(node) == before
        assert [(await node.chat(name, headers=key)).text for name in names] == answers
        assert (await node.chat("filed")).status == 401
        assert {each["pid"] for model in before["models"] for each in model["instances"]} == set(node.recorded_pids())
    assert sum(row["requests"] for row in (await node.get("/admin/usage"))["usage"]) == 3 * len(names) + 1
    assert node.violations() == ""
