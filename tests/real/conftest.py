"""One poold with real vLLM for all tests in this folder, since its first start takes about a minute.

A test may disturb it, but leaves both models registered as they were.
"""

import asyncio

import pytest

from tests.support.pool import Node
from tests.support.programs import vllm_python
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
        if item.path.parent.name == "real":
            for mark in (pytest.mark.vllm, pytest.mark.timeout(1200), pytest.mark.xdist_group("vllm")):
                item.add_marker(mark)


@pytest.fixture(scope="session")
def real_traces():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def real_node(tmp_path_factory, real_traces):
    export = "--otlp-traces-endpoint", f"{real_traces.url}/v1/traces"
    node = Node(
        tmp_path_factory.mktemp("real"),
        "real",
        env={"CUDA_VISIBLE_DEVICES": "", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
        # Only a request that brings a sampled traceparent is traced.
        tracing={"endpoint": real_traces.url, "sample_ratio": 0},
        worker={"engine_sockets": True},
        vllm={"python": vllm_python()},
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
    yield node
    asyncio.run(node.close())


@pytest.fixture
async def real(real_node):
    async with real_node.visit((CHAT, EMBED), START_TIMEOUT_S):
        yield real_node
    print(real_node.log[-6000:])
