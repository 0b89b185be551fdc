"""The real amdsmi package in a real daemon, over a stand-in for ROCm's library."""

import asyncio
import json

import psutil
import pytest

from poold.devices.vendors import for_container
from poold.domain import codec
from poold.domain.gpus import Device
from poold.util.units import GIB
from tests.support.commands import running
from tests.support.pool import ROOT
from tests.support.stand_ins.nvml import gpus_of
from tests.support.waiting import until


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def says(*gpus):
        (tmp_path / "new").write_text(json.dumps(gpus))
        (tmp_path / "new").replace(tmp_path / "amd")
        return {"AMD_STAND_IN": str(tmp_path / "amd"), "PYTHONPATH": f"{ROOT}/tests/support/stand_ins/rocm:{ROOT}"}

    return says


async def test_gpus_have_hips_numbers_and_an_engine_sees_only_its_own(nodes, rocm, monkeypatch):
    env = rocm({"hip": 3, "used": 2 * GIB, "busy": 35}, {"hip": 0}, {"hip": 2}, {"hip": 1})
    node = await nodes(env=env | {"ROCR_VISIBLE_DEVICES": "1,GPU-2a,3", "HIP_VISIBLE_DEVICES": "1,2"})
    gpus = await gpus_of(node)
    seen = [(each["index"], each["total_bytes"], each["foreign_bytes"], each["utilization"]) for each in gpus]
    assert seen == [(2, 24 * GIB, 0, 0), (3, 24 * GIB, 2 * GIB, 35)]
    await node.register("m", memory_gib=4, gpu_id=3)
    environ = psutil.Process((await node.instance("m"))["pid"]).environ()
    visible = {name: value for name, value in environ.items() if name.endswith("VISIBLE_DEVICES")}
    assert visible == {"CUDA_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "3"}
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    _, flags = for_container([codec.read(gpus[1], Device)], is_podman=True)
    assert flags == ["--device=/dev/kfd", "--device=/dev/dri/renderD152", "--group-add=keep-groups"]


async def test_a_faulty_gpu_is_out_of_service(nodes, rocm):
    env = rocm({"hip": 0, "ecc": 2}, {"hip": 1, "error": 10}, {"hip": 2, "ecc": 0})
    node = await nodes(env=env)
    assert (await node.register("m", memory_gib=4))["instances"][0]["gpu_id"] == "2"
    with running(node, "doctor", "--json", env=env) as doctor:
        await doctor.exit()
    for text in ("AMD 6.14.14", "GPU 0 has had 2 uncorrectable ECC errors", "amd-smi reset", "GPU 1 cannot be read"):
        assert text in doctor.output
    assert "nvidia-smi" not in doctor.output


async def test_a_sleep_waits_until_its_memory_shows_as_free(nodes, rocm):
    node = await nodes(env=rocm({"hip": 0}), worker={"sleep_ram_gib": 100})
    await node.register("m", memory_gib=8)
    pid = (await node.engine("m"))["core_pid"]

    async def is_measured():
        return (await gpus_of(node))[0]["utilization"] == 1

    rocm({"hip": 0, "used": 8 * GIB, "busy": 1, "processes": [[pid, 8 * GIB]]})
    await until(is_measured)
    sleeping = asyncio.create_task(node.admin("m", "sleep"))
    await node.engine_when("m", level=1)
    rocm({"hip": 0, "used": GIB, "processes": [[pid, GIB]]})
    assert (await sleeping)["level"] == 1
    assert (await node.instance("m"))["held_bytes"] == GIB
    assert (await node.chat("m")).status == 200
