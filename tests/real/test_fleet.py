import asyncio
import os

import pytest

from tests.support.cluster import pids_of
from tests.support.commands import poold
from tests.support.programs import vllm_python
from tests.support.real import ADAPTER, CHAT, ONE_THREAD, START_TIMEOUT_S, real_spec, write_adapter
from tests.support.stand_ins.spanning import sleeps_restarts_and_recovers

# Longer than a block of the prefix cache.
PROMPT = "The keeper of the lighthouse climbed the stairs every evening, and counted each of them aloud. " * 10


async def test_an_adapter_is_added_replaced_and_removed_under_load(real, tmp_path):
    async def text_of(model):
        return (
            await real.post("/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 6, "temperature": 0})
        ).text

    async def set_adapters(**added):
        real.config["models"][CHAT]["loras"] = original | {name: str(path) for name, path in added.items()}
        real.write_config()
        await poold(real, "reload")
        await real.model_when(
            CHAT, lambda model: not model["is_on_trial"] and model["loras"].keys() == {ADAPTER, *added}
        )

    async def client(model):
        expected = await text_of(model)
        while not is_done:
            assert await text_of(model) == expected

    original, pids, is_done = real.config["models"][CHAT]["loras"], pids_of(await real.model(CHAT)), False
    first, second = (write_adapter(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    plain = await text_of(CHAT)
    clients = asyncio.gather(client(ADAPTER), client(CHAT))
    try:
        await set_adapters(new=first, reference=second)
        texts = await text_of("new"), await text_of("reference")
        assert texts[0] != texts[1]
        await set_adapters(new=second)
        assert await text_of("new") == texts[1]
        # The same name and path as before, with other weights.
        write_adapter(first, seed=2)
        await set_adapters(new=first)
        assert await text_of("new") == texts[1]
    finally:
        await set_adapters()
        is_done = True
        await clients
    assert (await real.chat("new")).status == 404
    assert (await text_of(CHAT), pids_of(await real.model(CHAT))) == (plain, pids)


@pytest.mark.both_builds
async def test_the_base_model_keeps_its_own_weights_beside_an_adapters_request(real):
    async def likelihoods():
        reply = await real.chat(CHAT, "Hello", max_tokens=3, temperature=0, logprobs=True)
        return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]

    alone = await likelihoods()
    for leaves in (False, True):
        tuned = await (await real.stream(ADAPTER, max_tokens=900 if leaves else 15, ignore_eos=True)).read(2)
        if leaves:
            tuned.close()
        assert await likelihoods() == pytest.approx(alone, abs=1e-3)
        tuned.close()


@pytest.mark.skipif(not os.environ.get("TEST_SEVERAL_HOSTS"), reason="It takes minutes. `make test-hosts` runs it.")
async def test_one_model_over_two_hosts(nodes):
    head, *workers = await nodes.cluster(vllm={"python": vllm_python()}, env={"CUDA_VISIBLE_DEVICES": ""})
    await head.register("wide", fake=False, wait=False, **real_spec("distilbert/distilgpt2", hosts=2, env=ONE_THREAD))
    await sleeps_restarts_and_recovers(head, workers, "wide", START_TIMEOUT_S)
