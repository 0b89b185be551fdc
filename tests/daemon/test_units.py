"""`make install`, staged under a folder of the test's, and the units that it places."""

import os
import subprocess

import pytest

from poold.config.loading import load_config
from poold.config.schema import Role
from tests.support.pool import ROOT
from tests.support.programs import program

UNITS = ("poold.service", "poold.socket", "poold-engines.service")


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)


@pytest.fixture
def install(tmp_path):
    (binary := tmp_path / "built").write_text("#!/bin/sh\n")
    make = program("make", "install make")
    return lambda prefix: run(
        make, "install", f"--old-file={binary}", f"BINARY={binary}", f"DESTDIR={tmp_path}/stage", f"PREFIX={prefix}"
    )


def test_systemd_accepts_the_installed_units(install, tmp_path):
    analyze = program("systemd-analyze", "install systemd")
    assert install(tmp_path / "prefix").returncode == 0
    (tmp_path / "prefix").symlink_to(f"{tmp_path}/stage{tmp_path}/prefix")
    units = [tmp_path / "prefix/lib/systemd/system" / name for name in UNITS]

    def complaints():
        verified = run(analyze, "verify", *units)
        return [line for line in (verified.stdout + verified.stderr).splitlines() if "poold" in line]

    assert complaints() == []
    (tmp_path / "prefix/bin/poold").unlink()
    assert complaints()


def test_the_user_is_made_from_the_installed_file(install, tmp_path):
    sysusers = program("systemd-sysusers", "install systemd")
    install("/usr")

    made = run(sysusers, "--dry-run", f"--root={tmp_path}/stage")

    assert made.returncode == 0 and "Creating user 'poold'" in made.stderr


def test_the_installed_config_suits_the_units_and_is_never_overwritten(install, tmp_path):
    install("/usr")
    file = tmp_path / "stage/etc/poold/poold.toml"
    config = load_config(str(file), {})

    assert "ListenStream={}:{}\n".format(*config.address_of(Role.ROUTER)) in (ROOT / "systemd/poold.socket").read_text()
    assert str(config.state_dir) == "/var/lib/poold" and not file.stat().st_mode & 0o007
    assert os.access(tmp_path / "stage/usr/bin/poold", os.X_OK)
    file.write_text("# mine")
    assert install("/usr").returncode == 0 and file.read_text() == "# mine"
    assert "absolute path" in install("/with space").stderr


def test_the_service_starts_once_the_gpus_devices_and_the_container_runtimes_are_there():
    def values(unit, key):
        lines = (ROOT / "systemd" / unit).read_text().splitlines()
        return [line.removeprefix(f"{key}=") for line in lines if line.startswith(f"{key}=")]

    # "+" leaves the sandbox, and "-" allows for a host without the driver.
    assert "-+/usr/bin/nvidia-smi -L" in values("poold.service", "ExecStartPre")
    for unit in ("poold.service", "poold-engines.service"):
        assert {"docker.service", "podman.socket"} <= set(" ".join(values(unit, "After")).split())


def test_the_service_sets_nothing_that_breaks_cuda_or_surviving_engines():
    lines = (ROOT / "systemd/poold.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    harmful = {"PrivateDevices", "DevicePolicy", "ProtectClock", "MemoryDenyWriteExecute", "ProcSubset"}

    assert not settings.keys() & {*harmful, "PrivateTmp", "RemoveIPC", "DynamicUser", "ExecStopPost"}
    assert (settings["KillMode"], settings["RestartKillSignal"]) == ("process", "SIGUSR2")
