import signal

from tests.support.commands import poold
from tests.support.pool import free_ports
from tests.support.programs import vllm_python
from tests.support.real import START_TIMEOUT_S, real_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def test_a_host_with_no_way_to_the_hub_serves_what_a_peer_had_that_was_killed_in_mid_copy(nodes, tmp_path):
    head, holder = await nodes.cluster(1)
    await poold(head, "weights", "pull", MODEL)
    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}", "HF_HUB_CACHE": str(tmp_path / "empty")}
    await nodes(
        "cut-off",
        role="worker",
        cluster=holder.config["cluster"],
        worker={"copy_mb_per_s": 40},
        vllm={"python": vllm_python()},
        env=no_hub | {"CUDA_VISIBLE_DEVICES": ""},
    )
    await head.register("m", fake=False, wait=False, **real_spec(MODEL, max_model_len=256, worker_id="cut-off"))
    await head.model_when("m", lambda _: any(each.stat().st_size > 40e6 for each in tmp_path.glob("empty/*/blobs/*.*")))
    await holder.exit(signal.SIGKILL)
    await head.model_when("m", lambda model: "waiting to resume" in model["instances"][0]["detail"])
    await holder.start()
    await head.running("m", timeout=START_TIMEOUT_S)
    assert "Paris" in (await head.chat("m", "What is the capital of France?", max_tokens=12, temperature=0)).text
