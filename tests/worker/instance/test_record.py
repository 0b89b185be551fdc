import json

import pytest
from attrs import evolve

from poold.domain import codec
from poold.domain.models.allocation import Allocation
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.store.files import StateFiles
from poold.worker.instance.record import InstanceRecord
from poold.worker.instance.record_file import RecordFile, read_records
from tests.support.pool import ROOT

ASSIGNMENT = Assignment(id="i", spec=ModelSpec(alias="m", fake=True), allocation=Allocation(fraction=0.5))


@pytest.fixture
async def files():
    yield (made := StateFiles())
    await made.close()


async def test_both_corrections_of_format_1_become_remedies_and_are_dropped_together(tmp_path, files):
    stored = {"created_at": 0, "engine_fits_context": True, "remedies": {"--max-num-seqs": "62"}}
    await files.write(tmp_path / "m.json", stored | {"assignment": codec.write(ASSIGNMENT)})
    [record] = await read_records(tmp_path, files)

    similar, larger = (evolve(ASSIGNMENT, allocation=Allocation(fraction=each)) for each in (0.51, 0.7))
    assert record.remedies_for(similar) == {"--max-num-seqs": "62", "--max-model-len": "-1"}
    assert record.remedies_for(larger) == {}


async def test_a_stored_record_is_written_again_with_all_its_fields(tmp_path, files):
    [stored] = (ROOT / "tests/fixtures/state-1/instances").glob("pinned.*")
    before = json.loads(stored.read_text())["data"]
    del before["assignment"]
    [record] = [each for each in await read_records(stored.parent, files) if each.assignment.spec.alias == "pinned"]

    await RecordFile(tmp_path / "m.json", files).save(record)

    after = json.loads((tmp_path / "m.json").read_text())["data"]
    for name, value in before.items():
        assert value.items() <= after[name].items() if isinstance(value, dict) else after[name] == value, name


async def test_a_change_of_adapters_is_saved(tmp_path, files):
    record, file = InstanceRecord(assignment=ASSIGNMENT, created_at=0), RecordFile(tmp_path / "m.json", files)
    await file.create(record)
    for change in (("a", "/one", None), ("a", "/two", "refused"), ("a", None, None)):
        record.adapters = record.adapters.changed(*change)
        await file.save(record)
        assert (await read_records(tmp_path, files))[0].adapters == record.adapters
    assert (record.adapters.given, record.adapters.errors, set(record.adapters.past)) == ({}, {}, {"a=/one", "a=/two"})
