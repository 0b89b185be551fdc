import psutil
import pytest

from poold.devices.cpu import ram
from poold.devices.monitor import Claim, foreign_bytes
from poold.devices.sensor import Reading
from poold.domain.gpus import Device
from poold.util.units import GIB, MIB


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "stat"),
    [
        ("0::/system.slice/poold.service", "system.slice", "memory.max", "anon"),
        ("7:cpu:/\n4:memory:/box/inner", "memory/box", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_ram_is_limited_by_a_cgroup_above_the_own(tmp_path, membership, folder, limit_file, stat):
    (tmp_path / "self").write_text(membership)
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit_file).write_text(f"{200 * MIB}\n")
    (tmp_path / folder / "memory.stat").write_text(f"file {90 * MIB}\n{stat} {50 * MIB}\n")
    assert ram(tmp_path, tmp_path / "self") == (200 * MIB, 150 * MIB)


def test_a_cgroup_without_a_limit_changes_nothing(tmp_path):
    (tmp_path / "self").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert ram(tmp_path, tmp_path / "self")[0] == psutil.virtual_memory().total


def test_an_engine_that_nvml_cannot_see_is_taken_at_the_ledgers_word():
    reading = Reading(Device(index=0), used=20 * GIB, by_session={1: 7 * GIB})
    claims = [Claim(1, {0: 8 * GIB}, ()), Claim(2, {0: 10 * GIB}, ()), Claim(3, {1: 10 * GIB}, ())]
    assert foreign_bytes(reading, claims) == 3 * GIB
