import asyncio
from collections import Counter

from tests.support.cluster import pids_of
from tests.support.commands import poold
from tests.support.real import START_TIMEOUT_S, real_spec
from tests.support.waiting import until

MODEL = "tried"
CANARY = f"/admin/models/{MODEL}/canary"


async def test_a_canary_is_promoted_and_broken_ones_end_while_no_request_fails(real):
    async def client():
        while not is_done:
            stream = await (await real.stream(MODEL, max_tokens=3)).rest()
            assert stream.done and not stream.errors and {each["model"] for each in stream.events} == {MODEL}
            served[stream.instance] += 1

    async def view_when(condition):
        async def holds():
            assert not load.done(), load.exception()
            return condition(view := await real.get(CANARY)) and view

        return await until(holds, START_TIMEOUT_S, every=0.2)

    spec, served, is_done = real_spec("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256), Counter(), False
    await real.register(MODEL, fake=False, wait=False, **spec)
    try:
        await real.running(MODEL, timeout=START_TIMEOUT_S)
        load = asyncio.gather(client(), client())
        await poold(real, "models", "canary", MODEL, "max_model_len=512", "--percent", "50")
        view = await view_when(lambda view: view["confidence"]["ttft_s"] is not None)
        assert (view["stable"]["failed"], view["canary"]["failed"], view["canary"]["reply_tokens"]["p95"]) == (0, 0, 3)
        await poold(real, "models", "promote", MODEL)
        model = await real.model(MODEL)
        assert (model["max_model_len"], pids_of(model)) == (512, pids_of(view["canary"]))

        # vLLM does not start with the first, and refuses every request with the second.
        for changes, cause in (
            ({"args": [*spec["args"], "--no-such-flag"]}, "--no-such-flag"),
            ({"overrides": {"top_p": 7}}, "requests, and the stable version 0 of"),
        ):
            assert (await real.post(CANARY, {"changes": changes, "percent": 50})).status == 200
            assert cause in (await view_when(lambda view: view.status == 404)).message
        is_done = True
        await load
        print(f"Requests by instance: {served}")
        assert len(served) == 2 and pids_of(await real.model(MODEL)) == pids_of(model)
    finally:
        is_done = True
        await real.call("DELETE", f"/admin/models/{MODEL}")
