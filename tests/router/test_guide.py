"""The stage and the protocol that docs/developing/architecture.md shows, taken from that page as it stands."""

import re
import shutil
from contextlib import closing

from aiohttp import web

from poold.router.pipeline import STAGES
from tests.support.guide import example
from tests.support.pool import ROOT
from tests.support.simulated.virtual_pool import VirtualPool


def test_the_guides_stage_ends_a_long_stream_which_is_neither_resumed_nor_free():
    exec(example("A stage"), guide := {})
    with closing(VirtualPool(stages=(guide["Brief"], *STAGES))) as pool:
        pool.add("m", capacity=2)
        short, long = pool.ask("m", 5, stream=True), pool.ask("m", 500, stream=True)
        pool.host.finish(short.task, long.task)
        assert (short.outcome.status, long.outcome.error.message) == (200, "The reply is too long.")
        assert long.outcome.completion_tokens == len(long.text.split()) < 30
        assert len(pool.servers["m0"].bodies) == 2 and not any(pool.routers[0].holds().values())


async def test_the_guides_protocol_is_one_module_and_one_line_in_the_list(nodes, aiohttp_server, tmp_path):
    package = shutil.copytree(ROOT / "poold", tmp_path / "source" / "poold")
    (package / "protocols/words.py").write_text(example("A protocol"))
    registry = package / "protocols/registry.py"
    listed = "from poold.protocols.words import Words\n" + registry.read_text()
    registry.write_text(re.sub(r"    Anthropic\(\),\n", r"\g<0>    Words(),\n", listed))
    events = b'data: {"word": "one"}\n\ndata: {"read": 3, "written": 7}\n\n'

    async def answer(_):
        return web.Response(body=events, content_type="text/event-stream")

    (app := web.Application()).router.add_post("/v1/words", answer)
    url = str((await aiohttp_server(app)).make_url("/v1"))
    node = await nodes(env={"PYTHONPATH": str(package.parent)}, models={"m": {"engine": "remote", "url": url}})

    assert (await node.post("/v1/words", {"model": "m", "stream": True})).body == events
    [row] = (await node.get("/admin/usage"))["usage"]
    assert (row["prompt_tokens"], row["completion_tokens"]) == (3, 7)
