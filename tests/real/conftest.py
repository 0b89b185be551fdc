"""One poold for each build of vLLM serves all tests in this folder, since its first start takes about a minute.

Every test runs on the CPU build, and those marked `both_builds` on the official wheel too.
A test may disturb it, but leaves both models registered as they were.
"""

import asyncio
from pathlib import Path

import pytest

from tests.support.pool import Node
from tests.support.programs import VLLM_BUILDS
from tests.support.real import (
    ADAPTER,
    CHAT,
    EMBED,
    ONE_THREAD,
    START_TIMEOUT_S,
    real_spec,
    write_adapter,
    write_tool_model,
)
from tests.support.stand_ins.otlp import OtlpReceiver


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            build = item.callspec.params.get("build", "cpu") if hasattr(item, "callspec") else "cpu"
            for mark in (pytest.mark.vllm, pytest.mark.timeout(1200), pytest.mark.xdist_group(f"vllm-{build}")):
                item.add_marker(mark)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_builds"):
        metafunc.parametrize("build", VLLM_BUILDS)


@pytest.fixture
def build():
    return "cpu"


@pytest.fixture(scope="session")
def real_traces():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def real_nodes():
    yield (nodes := {})
    for node in nodes.values():
        asyncio.run(node.close())


def launch(python, tmp_path_factory, real_traces):
    export = "--otlp-traces-endpoint", f"{real_traces.url}/v1/traces"
    node = Node(
        tmp_path_factory.mktemp("real"),
        "real",
        env={"CUDA_VISIBLE_DEVICES": "", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
        # Only a request that brings a sampled traceparent is traced.
        tracing={"endpoint": real_traces.url, "sample_ratio": 0},
        worker={"engine_sockets": True},
        vllm={"python": python},
        models={
            CHAT: real_spec(
                write_tool_model(tmp_path_factory.mktemp("chat")),
                *export,
                max_model_len=1024,
                loras={ADAPTER: str(write_adapter(tmp_path_factory.mktemp("adapter")))},
                sleep={"allow_level2": True},
            ),
            # With its worker process and shared memory, since this is the one whose remains are looked for.
            EMBED: real_spec("sentence-transformers/all-MiniLM-L6-v2", env=ONE_THREAD),
        },
    )
    node.launch()
    return node


@pytest.fixture
async def real(build, real_nodes, tmp_path_factory, real_traces):
    if build not in real_nodes:
        real_nodes[build] = launch(VLLM_BUILDS[build](), tmp_path_factory, real_traces)
    async with real_nodes[build].visit((CHAT, EMBED), START_TIMEOUT_S) as node:
        yield node
    print(node.log[-6000:])
