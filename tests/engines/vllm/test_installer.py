"""scripts/install-vllm on a host with a GPU. nvidia-smi, Python and pip are stand-ins."""

import os
import subprocess

import pytest

from tests.support.pool import ROOT

PROGRAMS = {
    "nvidia-smi": 'echo "GPU 0: Stand-in"',
    "vllm": 'echo "ran vllm $*"',
    "python3": """
        venv=$(dirname "$0")/..
        case "$*" in
        "-m venv "*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$(dirname "$0")/vllm" "$4/bin";;
        "-m pip install "*)
            seq 600
            cli=$venv/lib/python3.11/site-packages/vllm/entrypoints/cli
            mkdir -p "$cli" && touch "$cli/$COMMAND.py"
            exit "$PIP_STATUS";;
        esac""",
}


def install(folder, command="main", pip_status=0):
    for name, script in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    env = {
        "PATH": f"{folder}:{os.defpath}",
        "XDG_CACHE_HOME": folder,
        "COMMAND": command,
        "PIP_STATUS": str(pip_status),
    }
    ran = subprocess.run([ROOT / "scripts/install-vllm"], env=env, capture_output=True, text=True)
    return ran, folder / "poold/vllm-gpu.log"


@pytest.mark.parametrize(("command", "downloads"), [("download_kernels", True), ("main", False)])
def test_kernels_are_downloaded_where_vllm_can_and_pips_lines_go_to_a_log(tmp_path, command, downloads):
    ran, log = install(tmp_path, command)
    assert ran.stdout == f"{tmp_path}/poold/vllm-gpu/bin/python\n"
    assert len(ran.stderr.splitlines()) < 8 and "600" in log.read_text()
    assert ("ran vllm download-kernels" in log.read_text()) is downloads


def test_a_failure_names_the_log(tmp_path):
    ran, log = install(tmp_path, pip_status=1)
    assert (ran.returncode, ran.stdout) == (1, "") and str(log) in ran.stderr
