from attrs import evolve

from poold.domain import codec
from poold.domain.models.instance import Assignment
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.worker.instance.record import InstanceRecord


def test_both_corrections_of_format_1_become_remedies_and_are_dropped_together():
    assignment = Assignment(id="i", spec=ModelSpec(alias="m", fake=True), allocation=Allocation(fraction=0.5))
    stored = {"created_at": 0, "engine_fits_context": True, "remedies": {"--max-num-seqs": "62"}}
    record = codec.read(stored | {"assignment": codec.write(assignment)}, InstanceRecord)

    record.set_prepared(evolve(assignment, allocation=Allocation(fraction=0.51)))
    assert record.remedies == {"--max-num-seqs": "62", "--max-model-len": "-1"}

    record.set_prepared(evolve(assignment, allocation=Allocation(fraction=0.7)))
    assert codec.from_json(codec.to_json(record), InstanceRecord).remedies == {}
