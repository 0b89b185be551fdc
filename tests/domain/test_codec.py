"""Values that only a newer poold knows."""

import pytest

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.domain.models import features
from poold.domain.models.instance import InstanceReport
from poold.domain.models.spec import ModelSpec


@pytest.mark.parametrize(
    ("field", "value", "usable"),
    [
        ("status", "PAUSED", False),
        ("sleep_level", 7, False),
        ("sleep_level", "deep", False),
        ("engine", "sglang", True),
        ("error_code", "too_hot", True),
        ("holdup", 5, True),
    ],
)
def test_an_unknown_value_from_a_daemon_is_kept_and_one_from_a_person_is_refused(field, value, usable):
    report = codec.read({field: value}, InstanceReport)
    assert report.has_known_state is usable
    assert codec.parse_json(codec.to_json(report))[field] == value
    with pytest.raises(PoolError, match=f"{field} must be one of"):
        codec.read_strictly({field: value}, InstanceReport)


@pytest.mark.parametrize("fields", [{"status": None}, {"sleep_level": [1]}, {"holdup": True}, {"engine": 3}])
def test_a_value_of_the_wrong_type_is_still_refused(fields):
    with pytest.raises(PoolError, match="must be one of"):
        codec.read(fields, InstanceReport)


def test_a_model_needs_an_added_field_only_if_it_sets_it(monkeypatch):
    monkeypatch.setattr(features, "_ADDED_FIELDS", ["priority", "labels"])
    plain, using = ModelSpec(alias="m", fake=True), ModelSpec(alias="m", fake=True, priority=1, labels={"a": "b"})
    assert features.missing_features(plain, ()) == ""
    assert features.missing_features(using, ()) == "field priority and field labels"
    assert features.missing_features(using, features.own_features()) == ""
