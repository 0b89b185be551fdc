"""The real NVML binding in a real daemon, against a compiled stand-in for the driver's library."""

import json
import signal

import pytest

from poold.devices.nvidia import has_nvidia_device
from poold.util.own_module import own_module
from poold.util.units import GIB
from tests.support.commands import running
from tests.support.stand_ins.models.model_folders import LLAMA_8B, QWEN_SMALL, model_folder
from tests.support.stand_ins.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST, NOT_AVAILABLE, NOT_SUPPORTED, gpu, gpus_of
from tests.support.waiting import until

pytestmark = pytest.mark.slow


async def test_gpus_are_read_with_what_other_programs_use_and_a_lost_one_is_left_out(nodes, driver):
    env = driver.says(gpu("a", 24, 2, 35), gpu("b", error=GPU_IS_LOST), gpu("c", 80), gpu("d", error=NOT_SUPPORTED))
    first, third, unified = await gpus_of(await nodes(env=env))
    assert first == {
        "index": 0,
        "name": "Stand-in GPU",
        "uuid": "GPU-a",
        "kind": "gpu",
        "total_bytes": 24 * GIB,
        "foreign_bytes": 2 * GIB,
        "utilization": 35,
    }
    assert (third["index"], third["total_bytes"]) == (2, 80 * GIB)
    assert (unified["index"], unified["total_bytes"] > GIB) == (3, True)


async def test_cuda_visible_devices_is_respected_and_indices_stay_the_hosts(nodes, driver):
    env = driver.says(gpu("a"), gpu("b"), gpu("c-long"), gpu("d")) | {"CUDA_VISIBLE_DEVICES": "1, GPU-c"}
    node = await nodes(env=env)
    assert [each["index"] for each in await gpus_of(node)] == [1, 2]
    await node.register("m", memory_gib=4, tensor_parallel_size=2)
    assert (await node.engine("m"))["env"]["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert (await node.post("/admin/models/register", {"alias": "x", "fake": True, "gpu_id": 0})).status == 400


async def test_a_sleepers_residue_is_measured_where_nvml_can_see_it(nodes, driver):
    node = await nodes(env=driver.says(gpu("a", 24, 1)), worker={"sleep_ram_gib": 100})
    for alias in ("seen", "unseen"):
        await node.register(alias, memory_gib=8)
    seen, unseen = [(await node.engine(alias))["core_pid"] for alias in ("seen", "unseen")]

    driver.says(gpu("a", 24, 1 + 3 + 8), f"process 0 {seen} {3 * GIB}", f"process 0 {unseen} {NOT_AVAILABLE}")
    await node.admin("seen", "sleep")
    driver.says(gpu("a", 24, 1 + 3 + 1.5), f"process 0 {seen} {3 * GIB}", f"process 0 {unseen} {NOT_AVAILABLE}")
    await node.admin("unseen", "sleep")

    assert [(await node.instance(alias))["held_bytes"] for alias in ("seen", "unseen")] == [3 * GIB, 1.5 * GIB]
    assert (await gpus_of(node))[0]["foreign_bytes"] == GIB


@pytest.mark.slow
async def test_a_hung_driver_stops_neither_serving_nor_shutdown(nodes, driver):
    node = await nodes(env=driver.says(gpu("a")), worker={"sleep_ram_gib": 100})
    await node.register("m", memory_gib=8)
    driver.says("hang")
    assert (await node.admin("m", "sleep"))["level"] == 1
    assert (await node.chat("m")).status == 200
    assert "NVML does not answer" in node.log
    assert await node.exit(signal.SIGTERM) == 0


async def test_a_host_that_has_lost_its_gpus_takes_no_work_and_says_so(nodes, driver):
    node = await nodes(env=driver.says(gpu("a")))
    await node.register("m", memory_gib=8)
    await node.exit(signal.SIGTERM)
    driver.says(f"init {DRIVER_NOT_LOADED}")
    await node.start()

    model = await node.model_when("m", lambda model: model["status"] == "PENDING" and not model["instances"])
    assert "had GPUs and now has none" in model["error"]
    assert "Driver Not Loaded" in (await node.get("/admin/workers"))["workers"][0]["error"]


async def test_an_instance_follows_its_gpu_when_the_indices_change(nodes, driver):
    node = await nodes(env=driver.says(gpu("small", 8), gpu("large", 80)))
    assert (await node.register("m", memory_gib=40))["instances"][0]["gpu_id"] == "1"
    await node.exit(signal.SIGTERM)
    driver.says(gpu("large", 80), gpu("small", 8))
    await node.start()

    await until(lambda: node.recorded_pids())
    assert (await node.chat("m")).status == 200
    assert (await node.engine("m"))["env"]["CUDA_VISIBLE_DEVICES"] == "0"


async def test_engines_serve_on_when_poold_restarts_with_a_broken_driver(nodes, driver):
    node = await nodes(env=driver.says(gpu("a")))
    pid = (await node.register("m", memory_gib=8))["instances"][0]["pid"]
    driver.says(f"init {DRIVER_NOT_LOADED}")
    await node.restart(signal.SIGUSR2)
    assert ((await node.chat("m")).status, (await node.instance("m"))["pid"]) == (200, pid)


async def test_a_sleeper_whose_estimated_share_no_longer_fits_is_sized_anew(nodes, driver, tmp_path):
    node = await nodes(env=driver.says(gpu("a", 8)), worker={"sleep_ram_gib": 100})
    path = model_folder(tmp_path / "model", QWEN_SMALL, 1000)
    before = (await node.register("m", model_path=path))["instances"][0]["allocation"]["fraction"]
    await node.admin("m", "sleep")
    core = (await node.engine("m"))["core_pid"]
    driver.says(gpu("a", 8, 5), f"process 0 {core} 1")
    await node.instance_when("m", stranded=True)

    assert (await node.chat("m")).status == 200
    assert (await node.instance("m"))["allocation"]["fraction"] == 2 / 8 < before


async def test_a_model_whose_share_stopped_fitting_while_it_waited_to_start_is_sized_anew(nodes, driver, tmp_path):
    node = await nodes(env=driver.says(gpu("a", 8)), sleep={"min_awake_s": 1000})
    await node.register("in-use", memory_gib=7)
    await node.chat("in-use")
    path = model_folder(tmp_path / "model", QWEN_SMALL, 1000)
    await node.post("/admin/models/register", {"alias": "m", "fake": True, "model_path": path})
    await node.instance_when("m", detail="waiting for GPU 0 to fall idle")
    core = (await node.engine("in-use"))["core_pid"]
    driver.says(gpu("a", 8, 5), f"process 0 {core} 1")
    await node.instance_when("m", stranded=True)

    assert (await node.chat("m")).status == 200
    assert (await node.instance("m"))["allocation"]["fraction"] == 2 / 8


async def test_doctor_reads_the_driver_and_its_gpus(nodes, driver):
    node = nodes.make()
    node.write_config()

    async def findings(*state):
        with running(node, "doctor", "--json", env=driver.says(*state)) as doctor:
            await doctor.exit()
        found = json.loads(doctor.output)["findings"]
        return [(each["verdict"], each["found"]) for each in found if each["subject"] in ("driver", "GPUs")]

    assert await findings(gpu("a", 24, 2)) == [
        ("ok", "NVIDIA 570.86.10"),
        ("ok", "GPU 0: Stand-in GPU, 2.0 GiB of 24.0 GiB in use"),
    ]
    assert await findings() == [("ok", "NVIDIA 570.86.10"), ("warning", "The driver shows none.")]
    [(verdict, found)] = await findings(f"init {DRIVER_NOT_LOADED}")
    assert verdict == "problem" and "Driver Not Loaded" in found


async def test_vllms_advice_is_taken_although_other_programs_use_has_drifted(nodes, driver, tmp_path):
    (wrapper := tmp_path / "hybrid").write_text(
        f"""#!/bin/sh
        case "$*" in *"--max-num-seqs 62") exec "$@";; esac
        echo '{gpu("a", 24, 1.1)}' >{driver.path}.new && mv {driver.path}.new {driver.path}
        echo 'ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (62).'; exit 1"""
    )
    wrapper.chmod(0o755)
    command = [str(wrapper), *own_module("poold.engines.fake_server")]
    node = await nodes(env=driver.says(gpu("a", 24, 1)), vllm={"command": command}, worker={"crash_limit": 2})

    await node.register("m", fake=False, model_path=model_folder(tmp_path / "model", LLAMA_8B, 15 * GIB), wait=False)

    model = await node.model_when("m", lambda model: model["status"] in ("RUNNING", "ERROR"))
    assert model["status"] == "RUNNING"
    assert "From now on it starts with --max-num-seqs 62." in node.log


async def test_a_late_driver_is_waited_for(nodes, driver):
    node = await nodes(env=driver.says(f"init {DRIVER_NOT_LOADED}"))
    assert "WARNING" in next(line for line in node.log.splitlines() if "poold tries again" in line)
    await node.register("m", memory_gib=1)
    await node.admin("m", "sleep")

    driver.says(gpu("a"))

    await node.model_when("m", lambda model: [each["gpu_id"] for each in model["instances"]] == ["0"])
    assert [each["uuid"] for each in await gpus_of(node)] == ["GPU-a"]
    assert "has found GPU 0" in (await node.events("device_changed"))[0]["message"]


async def test_a_lost_gpu_is_out_of_service_and_its_models_move(nodes, driver):
    node = await nodes(env=driver.says(gpu("a", 80), gpu("b")), worker={"sleep_ram_gib": 100})
    assert (await node.register("m", memory_gib=8))["instances"][0]["gpu_id"] == "0"

    driver.says(gpu("a", 80, error=GPU_IS_LOST), gpu("b"))
    await node.admin("m", "sleep")

    await node.model_when("m", lambda model: [each["gpu_id"] for each in model["instances"]] == ["1"])
    assert (await node.chat("m")).status == 200
    assert "has lost GPU 0" in (await node.events("device_changed"))[0]["message"]


async def test_mig_devices_get_a_clear_message(nodes, driver):
    node = await nodes(env=driver.says(gpu("a")) | {"CUDA_VISIBLE_DEVICES": "MIG-1234"})
    assert "names MIG devices" in (await node.get("/admin/workers"))["workers"][0]["error"]


async def test_a_gpu_that_uses_the_hosts_ram_skips_level_1(nodes, driver):
    node = await nodes(env=driver.says(gpu("a", error=NOT_SUPPORTED)), worker={"sleep_ram_gib": 100})
    await node.register("m", memory_gib=1)
    assert (await node.admin("m", "sleep"))["level"] == 2


async def test_doctor_finds_what_a_gpu_build_of_vllm_would_miss(nodes, driver, tmp_path):
    for path, text in {"vllm/__init__.py": "", "torch/version.py": "cuda: Optional[str] = '13.0'\n"}.items():
        (file := tmp_path / "site" / path).parent.mkdir(parents=True)
        file.write_text(text)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\ncase "$2" in *sysconfig*) echo /nowhere;; *) echo {tmp_path}/site/vllm/__init__.py;; esac\n'
    )
    python.chmod(0o755)
    node = nodes.make(vllm={"python": str(python)})
    node.write_config()

    with running(node, "doctor", "--json", env=driver.says(gpu("a")) | {"PATH": str(tmp_path)}) as doctor:
        assert await doctor.exit() == 1

    fixes = " ".join(each["fix"] for each in json.loads(doctor.output)["findings"] if each["verdict"] == "problem")
    assert all(fix in fixes for fix in ("build-essential", "python3-dev", "driver 580 or newer"))


@pytest.mark.parametrize(
    ("vendor", "kind", "is_sign"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_card_without_a_driver_is_a_sign_of_a_gpu(tmp_path, vendor, kind, is_sign):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert has_nvidia_device(tmp_path) is is_sign
