"""GGUF models from the Hub, through the real Hub library and a small hub on loopback."""

import pytest

from poold.domain.failures import EngineFailure
from poold.models.spec import ModelSpec
from poold.weights.folder import FilesError
from poold.weights.quantisations import model_files, projector_file
from tests.support.programs import program
from tests.support.stand_ins.hub import COMMIT, Hub
from tests.support.stand_ins.models.tiny_gguf import LAYERS, write_model
from tests.weights.reading import fetch_files, inspect_files

SPLIT = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
NAMES = [
    *("README.md", "M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-IQ4_XS.gguf", "M-UD-Q5_K_XL.gguf", "M-BF16.gguf", "m.f16.gguf"),
    *("M-Q6_K.gguf", "M-other-Q6_K.gguf", "M-Q2_K-00001-of-00002.gguf", "imatrix.gguf", *SPLIT),
    *("M-Q4_K_M-00001-of-00001.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"),
]


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("Q4_K", ["M-Q4_K.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q5_K_XL", ["M-UD-Q5_K_XL.gguf"]),
        ("Q8_0", SPLIT),
        ("M-other-Q6_K.gguf", ["M-other-Q6_K.gguf"]),
    ],
)
def test_a_quantisation_names_exactly_its_own_files(wanted, files):
    assert model_files(NAMES, wanted) == files
    assert projector_file(NAMES) == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("", "one of: BF16, F16, IQ4_XS, M-Q6_K, M-other-Q6_K, Q2_K, Q4_K, Q4_K_M, Q8_0, UD-Q5_K_XL"),
        ("Q4", "names no file of its repository. After a colon, give one of: BF16, F16"),
        ("Q6_K", "could mean several files. After a colon, give one of: M-Q6_K, M-other-Q6_K"),
        ("Q2_K", "has only 1 of its 2 parts"),
    ],
)
def test_an_unclear_quantisation_gets_the_choices(wanted, said):
    with pytest.raises(FilesError) as refusal:
        model_files(NAMES, wanted)
    assert said in refusal.value.report["detail"]


@pytest.fixture
async def hub(aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    write_model(tmp_path / "tiny-Q4_K_M.gguf", tensors_per_file=12)
    hub.parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("tiny-*"))}
    hub.files = hub.parts | {"tiny-Q8_0.gguf": b"another"}
    return hub


async def test_it_is_sized_before_the_download_and_used_from_the_cache_when_the_hub_is_gone(hub, tmp_path):
    hub.files["mmproj-F16.gguf"] = b"projector"
    spec, options = ModelSpec(alias="m", model_name="org/open:Q4_K_M"), {"gguf": True, "projector": True}
    sized = await inspect_files(spec, hub.environ, **options)
    assert sized.weights_bytes == sum(map(len, [*hub.parts.values(), b"projector"]))
    assert sized.configs["gguf"]["block_count"] == LAYERS
    assert not list(tmp_path.glob("hf/**/*.gguf"))

    fetched = await fetch_files(spec, hub.environ, lambda _: None, **options)
    assert (len(fetched.parts), fetched.weights_bytes) == (2, sized.weights_bytes)
    assert fetched.projector.endswith("/mmproj-F16.gguf") and "tiny-Q8_0.gguf" not in hub.downloaded
    await hub.server.close()
    assert await fetch_files(spec, hub.environ, lambda _: None, **options) == fetched
    with pytest.raises(EngineFailure, match="does not answer"):
        await inspect_files(ModelSpec(alias="m", model_name="org/open:Q8_0"), hub.environ, **options)


async def test_the_header_is_that_of_the_listed_commit_though_the_branch_moves(hub):
    def move():
        hub.push("d" * 40)
        hub.files |= dict.fromkeys(hub.parts, b"no longer a model")

    hub.after_listing = move
    sized = await inspect_files(ModelSpec(alias="m", model_name="org/open:Q4_K_M"), hub.environ, gguf=True)
    assert (sized.commit, sized.configs["gguf"]["block_count"]) == (COMMIT, LAYERS)


async def test_llama_server_serves_a_split_model_from_the_hub(nodes, hub):
    server = program("llama-server", "run scripts/install-llama-cpp")
    models = {"tiny": {"model_name": "org/open:Q4_K_M"}, "wrong": {"model_name": "org/open:Q5_0"}}
    node = await nodes(env=hub.environ, llamacpp={"command": [server]}, models=models)
    assert (await node.chat("tiny", max_tokens=4)).text
    assert "give one of: Q4_K_M, Q8_0" in (await node.chat("wrong")).message


@pytest.mark.parametrize(
    "head",
    ["mtp-tiny-Q8_0", "eagle3-tiny-Q8_0", "dflash-tiny-Q8_0", "MTP/tiny-Q8_0", "tiny-Q8_0-MTP", "tiny-assistant.Q8_0"],
)
def test_a_draft_head_is_never_taken_for_the_model(head):
    for wanted in ("Q8_0", ""):
        assert model_files(["tiny-Q8_0.gguf", f"{head}.gguf"], wanted) == ["tiny-Q8_0.gguf"]
    with pytest.raises(FilesError):
        model_files(["tiny-Q4_0.gguf", f"{head}.gguf"], "Q8_0")


@pytest.mark.parametrize(
    "labels", [["Q4_K_M", "Q8_0", "F16"], ["Q8_0", "F16", "Q2_K"], ["MXFP4"], ["BF16", "Q5_K_M"], ["UD-Q4_K_M", "F16"]]
)
def test_latest_is_the_quantisation_that_llama_server_takes(labels):
    names = ["mmproj-Q8_0.gguf", *(f"m-{each}.gguf" for each in labels)]
    assert model_files(names, "latest") == [names[1]]


def test_a_model_that_includes_its_head_is_a_model():
    assert model_files(["tiny-MTP-Q8_0.gguf", "mtp-tiny-Q8_0.gguf"], "Q8_0") == ["tiny-MTP-Q8_0.gguf"]
    assert model_files(["tiny-MTP-Q8_0.gguf", "tiny-Q8_0.gguf"], "tiny-MTP-Q8_0") == ["tiny-MTP-Q8_0.gguf"]
