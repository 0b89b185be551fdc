"""scripts/install-vllm on a host with a GPU. nvidia-smi, Python and pip are stand-ins."""

import os
import subprocess

import pytest

from tests.support.pool import ROOT
from tests.support.programs import official_version

PROGRAMS = {
    "nvidia-smi": 'echo "GPU 0: Stand-in"',
    "vllm": 'echo "ran vllm $*"; exit "$KERNELS_STATUS"',
    "python3": """
        case "$*" in
        "-m venv "*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$(dirname "$0")/vllm" "$4/bin";;
        "-m pip install "*)
            seq 600
            for last; do :; done; cat "$last"
            exit "$PIP_STATUS";;
        esac""",
}


def install(folder, kernels_status=0, pip_status=0):
    for name, script in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    env = {
        "PATH": f"{folder}:{os.defpath}",
        "XDG_CACHE_HOME": folder,
        "KERNELS_STATUS": str(kernels_status),
        "PIP_STATUS": str(pip_status),
    }
    ran = subprocess.run([ROOT / "scripts/install-vllm"], env=env, capture_output=True, text=True)
    return ran, folder / "poold/vllm-gpu.log"


@pytest.mark.parametrize("kernels_status", [0, 1])
def test_the_tested_version_is_installed_with_or_without_the_optional_kernels(tmp_path, kernels_status):
    ran, log = install(tmp_path, kernels_status)
    assert (ran.returncode, ran.stdout) == (0, f"{tmp_path}/poold/vllm-gpu/bin/python\n")
    assert len(ran.stderr.splitlines()) < 8 and ("Warning" in ran.stderr) is bool(kernels_status)
    assert all(each in log.read_text() for each in ("600", f"=={official_version()}", "ran vllm download-kernels"))


def test_a_failure_names_the_log(tmp_path):
    ran, log = install(tmp_path, pip_status=1)
    assert (ran.returncode, ran.stdout) == (1, "") and str(log) in ran.stderr


def test_the_packages_extra_has_the_tested_version_too():
    assert f"    vllm=={official_version()}\n" in (ROOT / "setup.cfg").read_text()
