import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.gpus import GpuSet
from poold.models.spec import ModelSpec


def spec(**fields):
    return codec.read_strictly({"alias": "m", "model_name": "org/name"} | fields, ModelSpec)


@pytest.mark.parametrize(
    ("written", "reported"),
    [
        ("0", "0"),
        ("0,1", "0,1"),
        ("3, 0,2", "0,2,3"),
        (0, "0"),
        ([1, 0], "0,1"),
        (["10", "2"], "2,10"),
        ("both", "0,1"),
    ],
)
def test_every_form_of_gpu_id_is_reported_sorted(written, reported):
    assert codec.write(spec(gpu_id=written))["gpu_id"] == reported


def test_the_legacy_gpu_id_gets_a_warning(caplog):
    spec(gpu_id="both")
    assert "legacy" in caplog.text


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"gpu_id": "0,0"}, "gpu_id", "twice"),
        ({"gpu_id": -1}, "gpu_id", "begin at 0"),
        ({"gpu_id": ""}, "gpu_id", '"0,1"'),
        ({"gpu_id": True}, "gpu_id", '"0,1"'),
        ({"gpu_id": 0.1}, "gpu_id", '"0,1"'),
        ({"gpu_id": "0,1,2", "tensor_parallel_size": 2}, "tensor_parallel_size", "3 GPU"),
        ({"alias": "../etc"}, "alias", "a letter or a digit at its start"),
        ({"alias": "a/../b"}, "alias", "a letter or a digit at its start"),
        ({"alias": "--help"}, "alias", "a letter or a digit at its start"),
        ({"alias": "a\nb"}, "alias", r"'a\nb'"),
        ({"alias": "a\n"}, "alias", r"'a\n'"),
        ({"alias": "x" * 201}, "alias", "200"),
        ({"alias": 7}, "alias", "must be text"),
        ({"model_name": "/models/x"}, "model_name", "model_path"),
        ({"model_name": "--trust-remote-code"}, "model_name", "Hugging Face id"),
        ({"model_name": None}, "model_name", "required"),
        ({"model_path": "--port=1"}, "model_path", "absolute"),
        ({"model_path": "/a\0b"}, "model_path", "NUL"),
        ({"max_model_length": 5}, "max_model_length", "Did you mean 'max_model_len'?"),
        ({"sleep": {"level1_after": 5}}, "sleep.level1_after", "Did you mean 'level1_after_s'?"),
        ({"sleep": 5}, "sleep", "a table"),
        ({"max_model_len": "4096"}, "max_model_len", "not text in quotes"),
        ({"always_on": "false"}, "always_on", "true or false"),
        ({"capacity": True}, "capacity", "whole number"),
        ({"capacity": 0}, "capacity", "above 0"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization", "at most 1"),
        ({"gpu_memory_utilization": 0.5, "memory_gib": 8}, "memory_gib", "keep one"),
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas", "at least"),
        ({"engine": "tgi"}, "engine", "'vllm'"),
        ({"args": "--enforce-eager"}, "args", "a list"),
        ({"args": ["--max-num-seqs", 8]}, "args[1]", "text"),
        ({"args": ["other/model"]}, "args", "begin with a flag"),
        ({"args": ["--port", "1"]}, "args", "--port"),
        ({"args": ["--hos=0.0.0.0"]}, "args", "--host"),
        ({"args": ["--max_model_len=9"]}, "args", "set max_model_len"),
        ({"args": ["-tp", "2"]}, "args", "set tensor_parallel_size"),
        ({"env": {"A=B": "c"}}, "env", "'A=B'"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "env", "set gpu_id"),
    ],
)
def test_a_bad_field_is_named_with_its_fix(fields, param, says):
    with pytest.raises(PoolError) as refusal:
        spec(**fields)
    assert (refusal.value.code, refusal.value.param) == (Code.INVALID_REQUEST, param)
    assert says in refusal.value.message
    assert "\n" not in refusal.value.message


def test_flags_that_only_resemble_reserved_ones_are_allowed():
    args = ["--model-impl", "auto", "--max-num-seqs", "8", "--enable-lora", "--seed", "-1"]
    assert spec(args=args).args == tuple(args)


def test_daemons_skip_fields_from_a_newer_version():
    assert codec.read({"alias": "m", "model_name": "org/name", "new": 1, "sleep": {"newer": 2}}, ModelSpec) == spec()


def test_only_what_the_engine_is_launched_with_changes_the_launch_hash():
    assert spec(priority=5, capacity=1, always_on=True, min_replicas=2).launch_hash() == spec().launch_hash()
    assert spec(env={"A": "1", "B": "2"}).launch_hash() == spec(env={"B": "2", "A": "1"}).launch_hash()
    changed = [spec(max_model_len=9), spec(args=["-q"]), spec(env={"A": "1"}), spec(gpu_id=1), spec()]
    assert len({each.launch_hash() for each in changed}) == len(changed)


def test_the_launch_hash_is_the_same_in_every_version():
    """If it changed, an upgrade of poold would reload every model."""
    assert spec(gpu_id="0,1", args=["--enforce-eager"], memory_gib=8).launch_hash() == "025b8f28c5ad1fc5"


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("0123456789,- both"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


@seed(1)
@settings(max_examples=300, database=None, deadline=None)
@given(anything)
def test_any_gpu_id_is_refused_or_read_as_distinct_sorted_indices(value):
    try:
        gpus = GpuSet.parse(value)
    except ValueError:
        return
    assert list(gpus) == sorted(set(gpus))
    assert gpus[0] >= 0
    assert GpuSet.parse(str(gpus)) == gpus


@seed(2)
@settings(max_examples=500, database=None, deadline=None)
@given(st.sampled_from(sorted(codec.write(spec()))), anything)
def test_any_value_in_any_field_is_refused_or_survives_a_round_trip(field, value):
    try:
        read = spec(**{field: value})
    except PoolError:
        return
    assert codec.from_json(codec.to_json(read), ModelSpec) == read


COMMAND = {"engine": "command", "command": ["serve"], "memory_gib": 1}
REMOTE = {"engine": "remote", "url": "https://api.example.com/v1"}
CALLS = {"sleep_call": {"path": "/api/sleep?now"}, "wake_call": {"path": "/wake"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": ["serve"]}, 'set engine = "command"'),
        (COMMAND | {"command": []}, "command is required"),
        (COMMAND | {"memory_gib": None}, "memory_gib is required"),
        (COMMAND | {"memory_gib": 0, "gpu_id": 1}, "must be above 0 beside gpu_id"),
        (COMMAND | {"args": ["--flag"]}, "args does not reach a command"),
        (COMMAND | {"sleep_call": {"path": "/sleep"}}, "wake_call is missing"),
        (COMMAND | CALLS | {"paths": ["/api/"]}, "must not cover /api/sleep"),
        (COMMAND | {"paths": ["/a/../b"]}, "plain paths"),
        (COMMAND | {"image": "--privileged"}, "an image such as"),
        (COMMAND | {"overrides": {"model": "other"}}, "must not set model"),
        (COMMAND | {"spill_after_s": 1}, "no effect without fallbacks"),
        (REMOTE | {"url": "https://user:secret@api.example.com"}, "A key goes in api_key"),
        (REMOTE | {"url": "https://api.example.com/v1?secret"}, "with each name once"),
        (REMOTE | {"url": "https://api.example.com/v1?a=1&a=2"}, "with each name once"),
        (REMOTE | {"api_key_env": "sk-secret"}, "must be the name of a variable"),
        (REMOTE | {"api_key_env": "KEY", "api_key": "secret"}, "keep one of them"),
        (REMOTE | {"headers": {"Content-Length": "1"}}, "poold sets itself"),
        (REMOTE | {"headers": {"a": "b\r\nc: d"}}, "one line of ASCII"),
        (REMOTE | {"headers": {"api-key": "{key}"}}, "needs api_key or api_key_env"),
        (REMOTE | {"drop_params": ["stream"]}, "must not hold stream"),
        (REMOTE | {"url": "https://api.example.com/v1/chat/completions"}, "Leave out /chat/completions"),
        (REMOTE | {"model_name": "gpt-4o"}, "goes in served_name"),
        (REMOTE | {"api_key": "secret\r\nHost: other"}, "ASCII text without spaces"),
        (REMOTE | {"gpu_id": 0}, "no effect on a remote service"),
        ({"model_name": "org/name", "paths": ["/"]}, "must not cover /sleep"),
        ({"model_name": "org/name", "image": "org/vllm"}, "Give the image to a runtime"),
    ],
)
def test_a_command_or_a_service_that_cannot_work_is_refused(fields, cause):
    with pytest.raises(PoolError) as refusal:
        codec.read_strictly({"alias": "m"} | fields, ModelSpec)
    assert cause in refusal.value.message and "secret" not in refusal.value.message
