import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from attrs import evolve

from poold.launchers import procfs
from poold.launchers.base import Handle
from poold.launchers.process import ProcessGroup
from poold.worker.instance.logs import EngineLog, remove_old_logs
from tests.support.pool import processes_in
from tests.support.waiting import alive, until


@pytest.fixture
async def spawn(tmp_path):
    groups = []

    def start(script):
        groups.append(ProcessGroup.spawn(["sh", "-c", script], dict(os.environ), tmp_path / "log"))
        return groups[-1]

    yield start
    for group in groups:
        await group.terminate(0)


async def test_a_program_whose_pid_was_never_recorded_does_not_run(tmp_path):
    script = (
        "import os, sys, pathlib; from poold.launchers.process import ProcessGroup;"
        "print(ProcessGroup.spawn(['touch', sys.argv[1]], os.environ, pathlib.Path(sys.argv[2])).handle.pid,"
        " flush=True); os._exit(0)"
    )
    pid = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "ran", tmp_path / "log"]))
    await until(lambda: not alive(pid))
    assert not (tmp_path / "ran").exists()


async def test_the_resident_memory_of_every_process_counts_also_where_it_is_shared(spawn):
    # CUDA's pinned memory is such a mapping.
    pins = "import mmap, time; kept = mmap.mmap(-1, 1 << 26, mmap.MAP_SHARED | mmap.MAP_POPULATE); time.sleep(600)"
    group = spawn(f"for _ in 1 2; do {sys.executable} -c '{pins}' & done; wait")
    assert group.resident_bytes() < 1 << 26
    group.release()
    await until(lambda: group.resident_bytes() > 2 << 26)


async def test_processes_that_ignore_sigterm_or_left_the_group_are_killed(spawn):
    own_group = f"{sys.executable} -c 'import os, time; os.setpgid(0, 0); time.sleep(600)'"
    group = spawn(f"trap '' TERM; {own_group} & sleep 600 & wait")
    group.release()
    await until(lambda: len({os.getpgid(pid) for pid in processes_in(group.handle.pid)}) == 2)
    await group.terminate(0.05)
    assert processes_in(group.handle.pid) == []


async def test_a_reused_pid_and_another_boot_are_not_adopted(spawn, tmp_path):
    group = spawn("sleep 600")
    group.release()
    real, log = group.handle, tmp_path / "log"
    assert ProcessGroup.adopt(real, log)
    assert ProcessGroup.adopt(evolve(real, started=real.started - 1), log) is None
    assert ProcessGroup.adopt(evolve(real, boot_id="another"), log) is None

    await ProcessGroup(evolve(real, started=real.started - 1)).terminate(0)
    assert alive(real.pid)


async def test_orphans_are_ours_only_if_they_write_to_our_log(tmp_path):
    with (tmp_path / "theirs").open("w") as output:
        leader = subprocess.Popen(["sh", "-c", "sleep 600 &"], stdout=output, start_new_session=True)
    identity = Handle(leader.pid, procfs.stat(leader.pid).started, procfs.boot_id())
    leader.wait()
    try:
        assert ProcessGroup.adopt(identity, tmp_path / "ours") is None
        assert ProcessGroup.adopt(identity, tmp_path / "theirs")
    finally:
        os.killpg(leader.pid, signal.SIGKILL)


async def test_shared_memory_is_removed_unless_another_process_maps_it(spawn, tmp_path):
    own, shared = (Path(f"/dev/shm/poold-test-{os.getpid()}-{name}") for name in ("own", "shared"))
    mapper = (
        "import mmap, sys, time; files = [open(path, 'r+b') for path in sys.argv[1:]];"
        "maps = [mmap.mmap(file.fileno(), 0) for file in files]; time.sleep(600)"
    )
    try:
        for path in (own, shared):
            path.write_bytes(b"x")
        engine, stranger = (
            spawn(f'exec {sys.executable} -c "{mapper}" {paths}') for paths in (f"{own} {shared}", shared)
        )
        for group in (engine, stranger):
            group.release()
            await until(lambda group=group: str(shared) in procfs.shared_memory_files(group.handle.pid))
        await engine.terminate(0)
        assert (own.exists(), shared.exists()) == (False, True)
    finally:
        own.unlink(missing_ok=True)
        shared.unlink(missing_ok=True)


def test_a_file_of_another_dev_shm_is_not_taken_for_one_here(tmp_path, monkeypatch):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as bystander:
        found = os.fstat(bystander.fileno())
        (tmp_path / "1").mkdir()
        monkeypatch.setattr(procfs, "_PROC", tmp_path)
        for minor, files in ((os.minor(found.st_dev), {bystander.name}), (os.minor(found.st_dev) + 1, set())):
            (tmp_path / "1/maps").write_text(
                f"1000-2000 rw-s 00000000 00:{minor:02x} {found.st_ino} /dev/shm/its-own\n"
            )
            assert procfs.shared_memory_files(1) == files


async def test_a_killed_engines_semaphore_is_removed(spawn, tmp_path):
    holder = "from multiprocessing import *; s = get_context('spawn').Lock(); print(s._semlock.name)"
    engine = spawn(f'exec {sys.executable} -uc "{holder}; import time; time.sleep(600)"')
    engine.release()
    semaphore = Path("/dev/shm/sem." + (await until((tmp_path / "log").read_text)).strip("/\n"))
    assert semaphore.exists()

    await engine.terminate(0)

    assert not semaphore.exists()


async def test_an_exit_is_noticed_on_a_kernel_without_pidfd(spawn, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    group, noticed = spawn("exit 3"), asyncio.Event()
    group.watch(noticed.set)
    group.release()
    await noticed.wait()
    assert group.ending == "exited with code 3"


def test_a_log_is_followed_line_by_line_and_kept_within_its_limit(tmp_path):
    log = EngineLog(tmp_path, "org/name:v1", "abc")
    assert log.path.parent == tmp_path
    with log.path.open("ab", buffering=0) as engine:
        engine.write(b"one\n10%\r100%\nthree\nhalf a li")
        lines, cursor = log.lines(2, None)
        assert lines == ["100%", "three"]
        engine.write(b"ne\n")
        assert log.lines(2, cursor)[0] == ["half a line"]

        engine.write(b"x" * 5000 + b"\nthe end\n")
        log.limit(1000)
        engine.write(b"afterwards\n")
    assert log.path.read_bytes() == b"afterwards\n"
    assert Path(f"{log.path}.1").read_bytes() == (b"x" * 5000 + b"\nthe end\n")[-500:]


def test_only_the_newest_logs_of_removed_instances_are_kept(tmp_path):
    paths = [tmp_path / f"{age}.log" for age in range(30)]
    for age, path in enumerate(paths):
        path.touch()
        os.utime(path, (0, 1000 - age))
    remove_old_logs(tmp_path, {paths[-1]})
    assert set(tmp_path.iterdir()) == {*paths[:20], paths[-1]}


async def test_signals_do_not_wait_behind_reads_that_fill_the_shared_threads(spawn):
    group, mounted = spawn("sleep 600"), threading.Event()
    group.release()
    reads = [asyncio.create_task(asyncio.to_thread(mounted.wait)) for _ in range(64)]
    try:
        await asyncio.wait_for(group.terminate(0), 30)
        assert not alive(group.handle.pid)
    finally:
        mounted.set()
        await asyncio.gather(*reads)
