import io
import struct
from contextlib import suppress

import gguf
import numpy
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.domain import codec
from poold.domain.models.profile import WeightsKind
from poold.engines.llamacpp.facts import facts_of
from poold.models.spec import ModelSpec
from poold.sizing.sizer import ModelFacts
from poold.weights.files import ModelFiles
from poold.weights.gguf import _BLOCKS, BadGguf, read_metadata, read_model
from tests.support.stand_ins.models.tiny_gguf import write_model

LLAMA_3_8B = {
    "block_count": 32,
    "context_length": 8192,
    "embedding_length": 4096,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}
fuzz = settings(max_examples=100, deadline=None, database=None)


def write_header(path, architecture="llama", **values):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def facts(header, **fields):
    spec = ModelSpec(alias="m", model_path="/m.gguf", **fields)
    return facts_of(ModelFiles(1000, {"gguf": header}), spec, spec.args)


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "m.gguf"
    return write_header(path, number=7, fraction=0.5, flag=True, words=["a", "bc"], numbers=[1, 2]).read_bytes()


def test_reads_what_the_official_writer_wrote(header):
    kept = {"general.architecture": "llama", "number": 7, "fraction": 0.5, "flag": True, "numbers": [1, 2]}
    assert read_metadata(io.BytesIO(header)) == kept


def test_skips_long_values_and_reads_on(tmp_path):
    values = {"llama.text": "x" * 200_000, "llama.scores": [0.5] * 5000, "llama.block_count": 3}
    assert read_model(write_header(tmp_path / "m.gguf", **values))[0].keys() == {"general.architecture", "block_count"}


def test_a_header_names_its_family_and_quantisation():
    for known in (each for each in gguf.LlamaFileType if each <= gguf.LlamaFileType.MOSTLY_TQ2_0):
        header = {"general.architecture": "qwen3", "general.size_label": "8B", "general.file_type": known.value}
        kind = facts_of(ModelFiles(1, {"gguf": header}), ModelSpec(alias="m", model_path="/m.gguf"), ()).kind
        assert kind == WeightsKind("gguf", "qwen3", "8B", known.name.partition("_")[2])


def test_every_cut_of_a_header_is_refused(header):
    for length in range(len(header)):
        with pytest.raises(BadGguf, match="not a GGUF file" if length < 4 else "incomplete"):
            read_metadata(io.BytesIO(header[:length]))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60), "damaged"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, (1 << 64) - 1), "incomplete"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 9, 1), "value of type 9"),
    ],
)
def test_names_what_is_wrong(data, complaint):
    with pytest.raises(BadGguf, match=complaint):
        read_metadata(io.BytesIO(data))


@seed(8)
@fuzz
@given(st.lists(st.tuples(st.integers(4, 220), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused_but_never_crashes(header, damage):
    data = bytearray(header)
    for at, noise in damage:
        data[at : at + len(noise)] = noise
    with suppress(BadGguf):
        assert all(isinstance(key, str) for key in read_metadata(io.BytesIO(data)))


def test_a_split_model_is_all_of_its_parts(tmp_path):
    first = write_model(tmp_path / "m.gguf", tensors_per_file=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 and read_model(first)[1] == parts
    with pytest.raises(BadGguf, match=f"set model_path to {first}"):
        read_model(parts[1])
    parts[2].unlink()
    with pytest.raises(BadGguf, match=f"{parts[2].name} is not beside it"):
        read_model(first)
    with pytest.raises(BadGguf, match="must end in -00001-of-00003"):
        read_model(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_or_an_adapter_is_no_model(tmp_path):
    with pytest.raises(BadGguf, match="is not a file"):
        read_model(tmp_path)
    with pytest.raises(BadGguf, match="holds no model"):
        read_model(write_header(tmp_path / "lora.gguf", **{"general.type": "adapter"}))


@pytest.mark.parametrize(
    ("changes", "args", "kib"),
    [
        ({}, (), 128),
        ({}, ("-ctk", "q8_0", "--cache-type-v", "q4_0"), 52),
        ({}, ("--parallel", "3"), 384),
        ({}, ("--parallel", "3", "--kv-unified"), 128),
        ({"attention.head_count_kv": None}, (), 512),
        ({"attention.head_count_kv": [0, 0, 0, 8] * 8}, (), 32),
        ({"attention.key_length": 256, "attention.value_length": 256}, (), 256),
        ({"attention.causal": False}, (), 0),
        ({"attention.head_count": 0}, (), 0),
    ],
)
def test_kv_cache_for_a_token(changes, args, kib):
    assert facts(LLAMA_3_8B | changes, args=args).kv_bytes_per_token == kib * 1024


_values = st.integers(-5, 1 << 64) | st.floats() | st.booleans() | st.text(max_size=3)


@seed(8)
@fuzz
@given(st.dictionaries(st.sampled_from([*LLAMA_3_8B, "attention.key_length"]), _values | st.lists(_values, max_size=3)))
def test_any_header_gives_facts_that_can_travel(changes):
    found = facts(LLAMA_3_8B | changes, gpu_layers=5)
    assert found.kv_bytes_per_token >= 0 and found.context >= 0 and 0 < found.share_on_gpus <= 1
    assert codec.from_json(codec.to_json(found), ModelFacts) == found


@pytest.mark.parametrize(("architecture", "tensor"), [("eagle3", "fc"), ("qwen35", "blk.64.nextn.eh_proj.weight")])
def test_a_draft_head_is_known_by_its_header(tmp_path, architecture, tensor):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
    writer.add_tensor(tensor, numpy.zeros(8, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(BadGguf, match="is a draft head"):
        read_model(tmp_path / "m.gguf")


def test_the_sizes_of_blocks_are_those_of_the_official_library():
    assert {kind: gguf.GGML_QUANT_SIZES[kind] for kind in _BLOCKS} == _BLOCKS
