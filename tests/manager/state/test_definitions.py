"""Which definition holds, when several files and the API name the same thing."""

import pytest

from poold.domain.splits import Split
from poold.manager.state.definitions import merge
from poold.manager.state.records import API, ModelRecord
from poold.manager.state.registry import Registry
from poold.models.spec import ModelSpec
from poold.wire.daemons import Submission


def model(alias, *adapters):
    return ModelSpec(alias=alias, fake=True, loras=dict.fromkeys(adapters, "/srv/adapter"))


def split(name):
    return Split(name=name, targets={"base": 1})


class Pool:
    def __init__(self):
        self.registry = Registry(store=None, tasks=None, changed=None, counted=None)
        self.submissions = {}

    def submit(self, node, *definitions):
        self.submissions[node] = Submission(
            node_id=node,
            origin=f"{node}.toml",
            models=tuple(each for each in definitions if isinstance(each, ModelSpec)),
            splits=tuple(each for each in definitions if isinstance(each, Split)),
        )
        changes, refusals = merge(self.registry, self.submissions, now=0)
        for change in changes:
            change.table.pop(change.key, None)
            if change.row:
                change.table[change.key] = change.row
        again, _ = merge(self.registry, self.submissions, now=1)
        assert all(change.table.get(change.key) == change.row for change in again)
        return " ".join(refusals.get(node, ()))

    @property
    def defined(self):
        return [record.defined for _, record in sorted((self.registry.models | self.registry.splits).items())]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (model("base", "legal"), model("other", "legal")),
        (model("base", "legal"), model("legal")),
        (model("base", "legal"), split("legal")),
        (model("legal"), model("base", "legal")),
        (split("legal"), model("base", "legal")),
    ],
)
def test_a_name_stays_with_the_file_that_had_it_until_that_gives_it_up(first, second):
    pool = Pool()
    pool.submit("b")
    assert not pool.submit("a", first)

    assert "since a.toml on a uses 'legal' for another" in pool.submit("b", second)
    assert pool.defined == [first]

    pool.submit("a")
    assert pool.defined == [second]


def test_an_adapter_from_the_api_keeps_its_name():
    pool = Pool()
    pool.registry.models["base"] = ModelRecord(defined=model("base", "legal"), sources=(API,), created_at=0)

    assert "since the API uses 'legal'" in pool.submit("a", model("other", "legal"))
    assert pool.defined == [model("base", "legal")]


def test_a_model_whose_new_adapter_is_refused_serves_on_as_it_was():
    pool = Pool()
    pool.submit("a", model("base", "legal"))
    pool.submit("b", model("other", "sales"))

    assert "uses 'legal'" in pool.submit("b", model("other", "sales", "legal"))
    assert pool.defined == [model("base", "legal"), model("other", "sales")]
    assert pool.registry.models["other"].sources == ("b",)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([model("base", "legal"), model("other", "sales")], [model("base", "sales"), model("other", "legal")]),
        ([model("chat")], [split("chat")]),
        ([split("chat")], [model("chat")]),
        ([model("legal")], [model("base", "legal")]),
        ([model("base"), model("legal")], [model("base", "legal")]),
        ([model("base", "legal")], [model("base"), model("legal")]),
    ],
)
def test_one_edit_of_a_file_may_hand_its_names_around(before, after):
    pool = Pool()
    pool.submit("a", *before)

    assert not pool.submit("a", *after)
    assert pool.defined == after
    assert len(pool.registry.models) + len(pool.registry.splits) == len(after)


def test_a_split_cannot_take_the_name_of_another_files_model():
    pool = Pool()
    pool.submit("a", model("chat"))

    assert "a.toml on a defines that name differently" in pool.submit("b", split("chat"))
    assert pool.defined == [model("chat")]
