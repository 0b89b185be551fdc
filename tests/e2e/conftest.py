import sys

import pytest

from tests.support.stand_ins.hub import Hub


@pytest.fixture
async def hub(aiohttp_server, tmp_path):
    yield (made := await Hub.serve(aiohttp_server, tmp_path))
    made.may_finish.set()
    made.may_answer.set()


@pytest.fixture
def hub_host(hub, tmp_path):
    """The tables of a host that takes models from that Hub, and runs them on the fake engine."""

    def tables(cache="hf", **worker):
        env = hub.environ | {"HF_HUB_CACHE": str(tmp_path / cache)}
        vllm = {"command": [sys.executable, "-m", "poold.engines.fake_server"]}
        return {"env": env, "vllm": vllm, "worker": {"simulated_gpus": [24], **worker}}

    return tables
