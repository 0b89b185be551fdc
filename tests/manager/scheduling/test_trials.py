"""What a rollback goes back to, and when the reconciler calls for one."""

import pytest
from attrs import evolve

from poold.domain import codec
from poold.manager.scheduling.trials import without_failed_edit
from poold.manager.state.records import API, VERSIONS_KEPT, ModelRecord
from poold.models.instance import Status
from poold.models.spec import ModelSpec
from tests.support.simulated.tabletop import Tabletop, spec

GOOD = {"alias": "m", "model_name": "org/m", "fallbacks": ["other"], "defaults": {"top_k": 1}}
BAD = {"args": ["--nonsense"]}


def read(fields):
    return codec.read_strictly(fields, ModelSpec)


def edited(*edits):
    fields, record = GOOD, ModelRecord(defined=read(GOOD), sources=(API,), created_at=0, has_run=True)
    for edit in edits:
        record = record.redefined(read(fields := fields | edit), "", 0)
    return record


@pytest.mark.parametrize(
    ("edits", "kept"),
    [
        ([BAD | {"priority": 5}], {}),
        ([{"priority": 5}, BAD], {"priority": 5}),
        ([BAD, {"fallbacks": []}, {"price": {"input": 2}}], {"fallbacks": [], "price": {"input": 2}}),
        ([BAD | {"priority": 5}, {"priority": 6}], {"priority": 6}),
        ([BAD, {"priority": 5}, {"priority": 0}], {}),
        ([BAD, {"max_model_len": 512, "fallbacks": []}], {"fallbacks": []}),
        ([BAD, {"model_path": "/elsewhere", "worker_id": "b"}], {}),
        ([BAD, {"worker_id": "b"}], {"worker_id": "b"}),
        (
            [BAD | {"defaults": {"top_k": 2}}, {"defaults": {"top_k": 2, "seed": 3}}],
            {"defaults": {"top_k": 1, "seed": 3}},
        ),
        ([BAD, {"defaults": {}}], {"defaults": {}}),
        # The later min_replicas is above the max_replicas that comes back.
        (
            [{"max_replicas": 1}, BAD | {"max_replicas": 4}, {"min_replicas": 3, "priority": 1}],
            {"max_replicas": 1, "priority": 1},
        ),
        (
            [BAD | {"priority": 5}, {"fallbacks": []}, *({"capacity": each + 1} for each in range(30))],
            {"fallbacks": [], "capacity": 30},
        ),
    ],
)
def test_only_the_failed_edit_and_what_an_engine_starts_with_go_back(edits, kept):
    record = edited(*edits)
    assert without_failed_edit(record) == read(GOOD | kept)
    assert len(record.history) <= VERSIONS_KEPT


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_version_is_rolled_back_once_its_engine_is_given_up_although_the_old_ones_serve(replicas):
    pool = Tabletop(a=[24, 24, 24])
    pool.define(spec(min_replicas=replicas), has_run=True)
    pool.settle()
    pool.records["m"] = pool.records["m"].redefined(spec(min_replicas=replicas, args=("--nonsense",)), "", 0)
    pool.step()
    [new] = [each for each in pool.of("m") if each.replaces]

    pool.instances[new.id] = evolve(new, error="It crashed once.")
    assert pool.plan().roll_back is None
    pool.instances[new.id] = evolve(new, status=Status.ERROR, error="It exited.", log_excerpt="Loading\nBad flag\n")
    assert (pool.plan().roll_back, pool.plan().stop) == (
        "The old engines serve on. It exited. Its log ends with: Bad flag",
        [],
    )


def test_a_version_that_can_never_fit_is_rolled_back_before_an_engine_stops():
    pool = Tabletop(a=[24])
    pool.define(spec(), has_run=True)
    pool.settle()
    pool.records["m"] = pool.records["m"].redefined(spec(memory_gib=100), "", 0)

    plan = pool.plan()

    assert "100" in plan.roll_back and not plan.stop and not plan.place


def test_a_stored_rollback_of_a_files_model_keeps_standing_in_for_that_file():
    stored = {"defined": GOOD | BAD, "restored": GOOD, "sources": ["host"], "created_at": 0}
    record = codec.from_json(codec.to_json(codec.read(stored, ModelRecord)), ModelRecord)

    assert record.spec == read(GOOD)
    assert record.is_defined_as(read(GOOD | BAD)) and not record.is_defined_as(read(GOOD))
