import pytest

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.models.spec import ModelSpec


def typed(*args):
    return codec.read_strictly({"alias": "m", "model_name": "org/m", "args": list(args)}, ModelSpec)


@pytest.mark.parametrize("blank", [" ", "\t", "\r\n  ", "\u00a0", "\u3000", "\u200b", "\ufeff "])
def test_white_space_before_a_flag_is_dropped_and_hides_no_reserved_flag(blank):
    spec = typed(f"{blank}--enforce-eager", f"{blank}--dtype=half ", f"{blank}--seed 1", "--response-role", " a ")
    assert spec.args == ("--enforce-eager", "--dtype=half", "--seed", "1", "--response-role", " a ")
    for reserved in ("--port", "--port=1", "--port 1"):
        with pytest.raises(PoolError, match="must not hold --port"):
            typed("--enforce-eager", blank + reserved)


def test_a_stored_spec_keeps_its_words():
    spec = ModelSpec(alias="m", model_name="org/m", args=("--enforce-eager", " --port"))
    stored = codec.from_json(codec.to_json(spec), ModelSpec)
    assert stored.args == spec.args and stored.launch_hash() == spec.launch_hash()
