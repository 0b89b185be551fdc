"""A daemon in this process, on a clock that the test moves."""

import asyncio

from poold.daemon.daemon import StopMode
from tests.support.inprocess import daemon_for
from tests.support.pool import Node, say


class SkippingLoop(asyncio.SelectorEventLoop):
    skipped = 0.0

    def time(self):
        return super().time() + self.skipped


def test_a_first_token_after_more_than_ten_minutes_is_answered(tmp_path):
    node = Node(tmp_path, models={"m": {"fake": True, "fake_response": "At last."}})
    node.write_config()

    async def scenario():
        daemon = daemon_for(node)
        running = asyncio.create_task(daemon.run())
        await daemon.ready.wait()
        node.connect()
        try:
            before = (await node.running("m"))["instances"][0]
            body = {"model": "m", "messages": say("Hi"), "fake": {"hold_after": 0}}
            requests = asyncio.gather(
                node.post("/v1/chat/completions", body),
                node.post("/proxy/m/v1/chat/completions", body, role="worker"),
                node.stream("m", fake=body["fake"]),
            )
            await node.engine_when("m", held=3)
            for _ in range(700):
                asyncio.get_running_loop().skipped += 1
                await node.get("/health")
            await node.release("m")
            routed, proxied, stream = await requests
            assert {routed.text, proxied.text, (await stream.rest()).text} == {"At last."}
            assert (await node.instance("m"))["pid"] == before["pid"]
        finally:
            daemon.stop(StopMode.WITH_ENGINES)
            await running
            await node.close()

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(scenario())
