"""The checks of `poold doctor`."""

import asyncio
import os
import resource
import shutil
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path

import psutil
import pynvml
from attrs import frozen

import poold
from poold.config.catalog import Catalog
from poold.config.loading import load_config
from poold.config.schema import Config, Role
from poold.daemon import topology
from poold.daemon.control import running_pid
from poold.daemon.state import open_etcd
from poold.devices.amd import has_amd_device
from poold.devices.nvidia import mig_problem
from poold.devices.sensor import Reading, SensorError
from poold.devices.vendors import gpu_sensor
from poold.domain.errors import PoolError, StartupError
from poold.domain.failures import EngineFailure
from poold.domain.gpus import Vendor
from poold.launchers.container import ContainerRuntime
from poold.launchers.ports import is_free
from poold.launchers.programs import run_program
from poold.net.client.peers import Network
from poold.net.identity import HostIdentity
from poold.net.server.listener import PortInUse, bind
from poold.net.tls import client_tls
from poold.util.tasks import within
from poold.util.threads import in_own_thread
from poold.util.units import GIB, gib
from poold.weights.source import hub_cache
from poold.wire import operations as ops
from poold.wire.messages import Nothing, WorkerStatus, WorkerView

_DEADLINE_S = 30
_ROOM_FOR_STATE = 1 * GIB
_ROOM_FOR_MODELS = 20 * GIB
_FEW_FILES = 8192
# The oldest driver that runs each major version of CUDA.
_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
# These are taken from the running daemon's environment. None names a program, which sudo would run as root.
_SETTINGS = (
    "POOLD_ADMIN_KEY",
    "POOLD_CLUSTER_TOKEN",
    "POOLD_MANAGERS",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HF_HOME",
    "HF_HUB_CACHE",
    "XDG_CACHE_HOME",
)


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@frozen
class Finding:
    verdict: Severity
    subject: str
    found: str
    fix: str | None = None


ok, warning, problem = (partial(Finding, verdict) for verdict in Severity)


async def examine(config_path: str | None, role: str, environ: Mapping[str, str]) -> list[Finding]:
    try:
        pid = running_pid(load_config(config_path, environ).state_dir)
        environ = {**environ, **_settings_of(pid)}
        config = load_config(config_path, environ)
        roles = topology.check_startable(role, config)
        network = Network(config.token, client_tls(config.tls, config.origin), HostIdentity.of(config))
    except StartupError as error:
        return [problem("config", str(error), "Mend the file, and run this again for the other checks.")]
    checks: dict[str, Awaitable[list[Finding]]] = {
        "ports": _in_thread(_ports, config, roles, pid),
        "disk": _in_thread(_disks, config, roles, environ),
    }
    if Role.WORKER in roles:
        checks |= {"GPUs": _in_thread(_gpus, config, environ), "engines": _engines(config, environ)}
        checks["containers"] = _containers(config, environ)
    if Role.MANAGER in roles and config.manager.etcd:
        checks["etcd"] = _etcd(config)
    checks["peers"] = _peers(config, roles, network, pid)
    try:
        groups = await asyncio.gather(*(_with_timeout(subject, check) for subject, check in checks.items()))
    finally:
        await network.close()
    source = "no file, so the defaults" if config.origin == Config().origin else config.origin
    return [
        ok("config", f"{source}; this host runs {', '.join(sorted(roles))}"),
        ok("daemon", f"running as pid {pid}" if pid else "not running"),
        *(finding for group in groups for finding in group),
        *_open_files(),
    ]


async def _containers(config: Config, environ: Mapping[str, str]) -> list[Finding]:
    runtimes = [each for table in config.engine_tables.values() for each in (table, *table.runtimes.values())]
    images = [each.image for each in runtimes] + [spec.image for spec in config.models.values()]
    if not (config.containers.command or any(images)):
        return []
    try:
        runtime = await ContainerRuntime.find(config.containers, environ)
    except EngineFailure as failure:
        found, _, fix = failure.message.partition("; ")
        return [problem("containers", f"{found}.", fix.capitalize())]
    if not (answer := await run_program([*runtime.command, "ps", "--quiet"], environ, _DEADLINE_S)).ok:
        return [
            problem(
                "containers", f"{answer.last_line}.", "Let poold's user run containers; see docs/models/servers.md."
            )
        ]
    return [ok("containers", f"run with {runtime.command[0]}")]


def _settings_of(pid: int | None) -> dict[str, str]:
    try:
        environ = psutil.Process(pid).environ() if pid else {}
    except psutil.Error:
        return {}
    return {name: environ[name] for name in _SETTINGS if name in environ}


async def _with_timeout(subject: str, check: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await within(check, _DEADLINE_S)
    except TimeoutError:
        fix = "Look in `dmesg` for a hung driver or disk, and for a firewall that drops packets."
        return [problem(subject, f"The check did not end within {_DEADLINE_S} s.", fix)]


async def _in_thread(check: Callable[..., Iterable[Finding]], *arguments: object) -> list[Finding]:
    return await in_own_thread(lambda: list(check(*arguments)))


def _ports(config: Config, roles: Collection[Role], pid: int | None) -> Iterator[Finding]:
    for role in sorted(roles):
        host, port = config.address_of(role)
        try:
            bind(config, role).close()
        except StartupError as error:
            found, _, fix = str(error).removeprefix(f"{config.origin}: ").partition(". ")
            if not isinstance(error, PortInUse):
                yield problem("ports", f"{found}.", fix)
            elif pid:
                yield ok("ports", f"{role}: {host}:{port} is served")
            else:
                hint = "If a poold runs here with another config, give that one as --config."
                yield problem("ports", f"{found}.", f"{fix} {hint}")
        else:
            found = f"{role}: {host}:{port} is free"
            fix = "Restart poold if the config has changed, or give --role as poold has it."
            yield warning("ports", f"{found}, although poold is running.", fix) if pid else ok("ports", found)
    if Role.WORKER in roles:
        first, last = config.worker.engine_ports
        free = sum(map(is_free, range(first, last + 1)))
        found = f"engines: {free} of the ports {first} to {last} are free"
        yield ok("ports", found) if free else problem("ports", f"{found}.", "Widen engine_ports under [worker].")


def _disks(config: Config, roles: Collection[Role], environ: Mapping[str, str]) -> Iterator[Finding]:
    yield _disk("state", config.state_dir, _ROOM_FOR_STATE, "state_dir under [node]")
    if Role.WORKER in roles:
        yield _disk("models", hub_cache(environ), _ROOM_FOR_MODELS, "HF_HOME")


def _disk(purpose: str, folder: Path, room: int, setting: str) -> Finding:
    existing = next(each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        fix = f"Run this as poold's user, give that user the folder, or set {setting}."
        return problem("disk", f"{purpose}: this user cannot write to {folder}.", fix)
    free = shutil.disk_usage(existing).free
    found = f"{purpose}: {gib(free)} free for {folder}"
    return ok("disk", found) if free >= room else warning("disk", f"{found}.", f"Make room, or set {setting}.")


def _gpus(config: Config, environ: Mapping[str, str]) -> Iterator[Finding]:
    if config.worker.simulated_gpus:
        yield ok("GPUs", f"{len(config.worker.simulated_gpus)} simulated, for fake models")
        return
    if mig := mig_problem(environ.get("CUDA_VISIBLE_DEVICES")):
        found, _, fix = mig.partition(". ")
        yield problem("GPUs", f"{found}.", fix)
    sensor = gpu_sensor(environ)
    try:
        readings, version = sensor.read(()), sensor.driver_version()
    except SensorError as error:
        yield problem("driver", f"{error}.", f"See whether `{sensor.tool}` works. After a driver upgrade, reboot.")
        return
    if version:
        yield ok("driver", f"{sensor.vendor} {version}")
    elif readings:
        yield warning("driver", "Its version cannot be read.", f"See whether `{sensor.tool}` works.")
    elif has_amd_device():
        fix = "Install ROCm, and put poold's user into the groups render and video."
        yield warning("driver", "ROCm does not show this host's AMD GPU, so models would run on the CPU.", fix)
    else:
        fix = "If this host has a GPU, install its driver; in a container, pass the GPU in."
        yield warning("driver", "There is no NVIDIA driver, so models would run on the CPU.", fix)
    if version and not readings:
        yield warning("GPUs", "The driver shows none.", f"Check CUDA_VISIBLE_DEVICES, and `{sensor.tool}`.")
    yield from map(_gpu, readings)


def _gpu(reading: Reading) -> Finding:
    device, name = reading.device, f"GPU {reading.device.index}"
    if reading.unusable:
        found, _, fix = reading.unusable.partition(". ")
        return problem("GPUs", f"{name} {found}.", f"{fix}.")
    if reading.errors:
        reset = (
            f"amd-smi reset -G -g {device.uuid}" if device.vendor is Vendor.AMD else f"nvidia-smi -r -i {device.index}"
        )
        return problem("GPUs", f"{name} {reading.errors[0]}.", f"Reset it with `{reset}`.")
    if device.single_process:
        found = f"{name} is in the compute mode EXCLUSIVE_PROCESS, so its models are unloaded in place of sleeping."
        return warning("GPUs", found, f"`nvidia-smi -i {device.index} -c DEFAULT` lets them share it.")
    return ok("GPUs", f"{name}: {device.name}, {gib(reading.used)} of {gib(device.total_bytes)} in use")


async def _engines(config: Config, environ: Mapping[str, str]) -> list[Finding]:
    installations = await Catalog(config, environ).installations()
    findings = [
        (ok if each.fix is None else problem if each.required else warning)(each.engine, each.description, each.fix)
        for each in installations
    ]
    if cuda := max((each.cuda or 0 for each in installations), default=0):
        findings += await _in_thread(_driver_for, cuda)
    return findings


def _driver_for(cuda: int) -> Iterator[Finding]:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        version, needed = pynvml.nvmlSystemGetDriverVersion(), _DRIVER_FOR_CUDA.get(cuda, 0)
        if int(version.partition(".")[0]) < needed:
            found = f"vLLM is built for CUDA {cuda}, and the driver {version} is too old for that."
            yield problem("driver", found, f"Install driver {needed} or newer, or a vLLM for an older CUDA.")


async def _etcd(config: Config) -> list[Finding]:
    store = open_etcd(config)
    await store.open()
    try:
        leader = (await store.election.snapshot()).leader_url
    except (PoolError, StartupError) as error:
        return [problem("etcd", str(error), "Start etcd, or correct etcd under [manager].")]
    finally:
        await store.close()
    return [ok("etcd", f"it answers, and {leader or 'no manager'} leads")]


async def _peers(config: Config, roles: Collection[Role], network: Network, pid: int | None) -> list[Finding]:
    urls = topology.manager_urls(config, roles) or [topology.url_of(Role.MANAGER, config)]
    if Role.MANAGER in roles and not pid:
        urls = [url for url in urls if not topology.is_this_manager(url, config) and config.cluster.managers]
    findings = []
    workers: dict[str, WorkerView] = {}
    for url in urls:
        try:
            await (manager := network.managers([url])).call(ops.GET_PROTOCOL, Nothing())
            listed = () if config.has_joined else (await manager.call(ops.LIST_WORKERS, Nothing())).workers
        except PoolError as error:
            fix = "Start poold there, open its port, and check managers and token under [cluster]."
            findings.append(problem("peers", error.message, fix))
        else:
            findings.append(ok("peers", f"the manager at {url} answers"))
            workers |= {worker.worker_id: worker for worker in listed}
    return findings + await asyncio.gather(*(_worker(worker, network) for worker in workers.values()))


async def _worker(worker: WorkerView, network: Network) -> Finding:
    name = f"the worker {worker.worker_id}"
    if worker.status is WorkerStatus.INACTIVE:
        fix = f"Start poold there or, if it is gone for good: poold workers forget {worker.worker_id}"
        return warning("peers", f"{name} is inactive. {worker.error or ''}".strip(), fix)
    try:
        report = await network.worker(worker.worker_url).call(ops.WORKER_INFO, Nothing())
    except PoolError as error:
        return problem("peers", error.message, f"Open that port, or set advertise_host under [node] for {name}.")
    if trouble := report.trouble:
        return problem("peers", f"{name}: {trouble}", "Run `poold doctor` there.")
    if models := ", ".join(sorted({each.model for each in report.instances.values() if each.is_open})):
        found = f"{name} has engines from an older poold that are open to every user of its host: {models}."
        return warning("peers", found, "Close each with `poold models restart`.")
    if report.version != poold.__version__:
        found = f"{name} runs poold {report.version}, and this is {poold.__version__}."
        return warning("peers", found, "Versions may mix during an upgrade. Finish it, and restart that poold.")
    return ok("peers", f"{name} at {worker.worker_url} answers")


def _open_files() -> Iterator[Finding]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < most < _FEW_FILES:
        found = f"Only {most} files may be open, which allows about {most * 3 // 8} requests at once."
        yield warning("limits", found, "Raise the hard limit (`ulimit -Hn`), or use the systemd unit.")
