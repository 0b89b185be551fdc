"""The audit log's files."""

import json

import pytest

from poold.config.telemetry import AuditConfig
from poold.telemetry import audit
from poold.telemetry.audit import AuditLog


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_FLUSH_AFTER_S", 0)
    return tmp_path / "audit.jsonl"


async def write(log, **entry):
    log.record(entry)
    await log.close()


async def test_files_rotate_whole_lines_and_the_oldest_goes(path):
    log = AuditLog(path, AuditConfig(max_mb=0.001, keep=2))
    for number in range(8):
        await write(log, number=number, padding="x" * 400)
    files = sorted(path.parent.iterdir())
    kept = [[json.loads(line)["number"] for line in file.read_text().splitlines()] for file in files]
    assert kept == [[6, 7], [4, 5], [2, 3]]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


async def test_any_text_stays_on_one_line(path):
    await write(AuditLog(path, AuditConfig()), path='/a\n{"forged": 1}\udcff')
    assert json.loads(path.read_text())["path"] == '/a\n{"forged": 1}\\udcff'


async def test_a_full_disk_is_reported_once_and_writing_resumes(path, caplog):
    path.symlink_to("/dev/full")
    log = AuditLog(path, AuditConfig())
    for number in range(3):
        await write(log, number=number)
    assert caplog.text.count("Audit lines are being lost") == 1
    path.unlink()
    await write(log, number=3)
    assert json.loads(path.read_text())["number"] == 3


async def test_it_can_be_turned_off(path):
    await write(AuditLog(path, AuditConfig(enabled=False)), number=1)
    assert not path.exists()
