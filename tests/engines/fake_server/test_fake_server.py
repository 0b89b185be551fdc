"""What only the fake engine shows: its controls, its simulated GPUs, and the traps of a real GPU."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.engines.bare_engine import BareEngine, wait_for
from tests.support.waiting import alive

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"messages": HELLO}
HELD = ASK | {"fake": {"hold_after": 0}}
PROBE = {"X-Request-Id": "poold-probe-1"}


@pytest.fixture
def launch(tmp_path):
    engines = []

    def launch(*flags, gpus="0", **env):
        host = json.dumps({"dir": str(tmp_path), "gib": [24, 24]})
        env |= {"POOLD_SIMULATED_GPUS": host, "CUDA_VISIBLE_DEVICES": gpus}
        command = [sys.executable, "-m", "poold.engines.fake_server", "--gpu-memory-utilization=0", *flags]
        engines.append(BareEngine(command, tmp_path / f"{len(engines)}.log", env))
        return engines[-1]

    yield launch
    for engine in engines:
        engine.close()


@pytest.fixture
def violations(tmp_path):
    path = tmp_path / "violations"
    return lambda: path.read_text() if path.exists() else ""


def is_locked(path):
    return path.exists() and f":{path.stat().st_ino} " in Path("/proc/locks").read_text()


def share(fraction):
    return f"--gpu-memory-utilization={fraction}"


def state(engine):
    return engine.ok("/fake/state")


def answer(engine, body=ASK, headers=()):
    return engine.ok(CHAT, body, headers)["choices"][0]["message"]["content"]


def deltas(engine, body=ASK):
    _role, *chunks, _done = engine.stream(CHAT, body)
    return [delta for chunk in chunks if (delta := chunk["choices"][0]["delta"])]


def continuing(text):
    messages = [*HELLO, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def failure(engine):
    return engine.process.wait(60), engine.log.read_text().splitlines()[-1]


def wake_with_reload(engine):
    engine.ok("/wake_up?tags=weights", {})
    engine.ok("/collective_rpc", {"method": "reload_weights"})
    engine.ok("/wake_up?tags=kv_cache", {})


def test_it_forks_before_importing_aiohttp_or_the_rest_of_poold():
    code = "import sys, poold.engines.fake_server.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "aiohttp" not in modules
    ours = {name for name in modules if name.startswith("poold.") and ".fake_server" not in name}
    assert ours == {"poold.engines"}


def test_a_continuation_is_exact_except_after_whitespace(launch):
    engine = launch().ready()
    tokens = [delta["content"] for delta in deltas(engine)]
    assert len(tokens) == 24
    assert "\n" in tokens
    for cut in range(len(tokens) + 1):
        head = "".join(tokens[:cut])
        assert (head + answer(engine, continuing(head)) == "".join(tokens)) == (head == head.rstrip())
    assert answer(engine, {"messages": [{"role": "user", "content": "Bye"}]}) != "".join(tokens)


def test_a_completion_continues_except_after_whitespace(launch):
    engine = launch().ready()
    *chunks, _ = engine.stream(COMPLETIONS, {"prompt": "Go\n", "max_tokens": 30})
    tokens = [chunk["choices"][0]["text"] for chunk in chunks]
    assert "\n" in tokens
    for cut in range(1, 30):
        head = "".join(tokens[:cut])
        tail = engine.ok(COMPLETIONS, {"prompt": "Go\n" + head, "max_tokens": 30 - cut})["choices"][0]["text"]
        assert (head + tail == "".join(tokens)) == (head == head.rstrip())


def test_a_fixed_response_continues(launch):
    engine = launch("--fake-response=-one two, één two").ready()
    assert answer(engine) == "-one two, één two"
    assert answer(engine, continuing("-one two,")) == " één two"
    assert answer(engine, ASK | {"max_tokens": 2}) == "-one two,"
    assert engine.ok(COMPLETIONS, {"prompt": "Count:-one"})["choices"][0]["text"] == " two, één two"


def test_reasoning_batches_and_padding(launch):
    engine = launch("--fake-reasoning", "--fake-tokens-per-event=4").ready()
    thought, *said = deltas(engine, ASK | {"max_tokens": 9, "fake": {"token_bytes": 100}})
    assert thought == {"reasoning": "Let me think."}
    assert [len(delta["content"]) for delta in said] == [400, 200]


def test_a_held_request_goes_on_when_released(launch):
    engine = launch("--fake-tokens-per-event=5").ready()
    stream = engine.stream(CHAT, ASK | {"fake": {"hold_after": 2}})
    left = engine.send(CHAT, HELD)
    wait_for(lambda: state(engine)["held"] == 2)
    assert engine.metric("generation_tokens_total") == 2
    left.close()
    wait_for(lambda: state(engine)["aborted"] == 1)
    engine.ok("/fake/release", {})
    assert list(stream)[-2]["choices"][0]["finish_reason"] == "stop"
    expected = {"running": 0, "peak_running": 2, "requests": 2, "finished": 1, "aborted": 1}
    assert expected.items() <= state(engine).items()


def test_a_probe_skips_the_delays_and_is_counted_apart(launch):
    engine = launch("--fake-delay-ms=1e9", "--fake-token-ms=1e9", "--fake-first-token-ms=1e9").ready()
    engine.send(CHAT, ASK)
    wait_for(lambda: state(engine)["running"])
    assert answer(engine, headers=PROBE)
    assert {"probes": 1, "requests": 1, "running": 1, "finished": 0}.items() <= state(engine).items()


def test_the_state_shows_the_last_request_and_no_secret(launch):
    engine = launch("--unknown-to-the-fake", "7", HF_TOKEN="hush", VLLM_API_KEY="hush").ready()
    raw = b'{"prompt":  "Hi", "fake": {"status": 503}}'
    assert engine.call(COMPLETIONS, raw, {"X-Mark": "1"})[0] == 503
    seen = state(engine)
    assert (seen["last"]["path"], seen["last"]["headers"]["x-mark"]) == (COMPLETIONS, "1")
    assert (seen["last"]["body_sha256"], seen["last"]["body"]) == (
        hashlib.sha256(raw).hexdigest(),
        json.loads(raw),
    )
    assert (seen["env"]["CUDA_VISIBLE_DEVICES"], seen["core_pid"]) == ("0", engine.core().pid)
    assert "--unknown-to-the-fake" in seen["argv"]
    assert seen["env"]["HF_TOKEN"] == seen["env"]["VLLM_API_KEY"] == "(hidden)"


def test_the_official_client_reads_tools_vectors_audio_and_adapters(launch):
    engine = launch("--enable-lora", "--lora-modules", "pirate=/adapters/pirate").ready()
    with openai.OpenAI(base_url=f"http://127.0.0.1:{engine.port}/v1", api_key="none") as client:
        tools = [{"type": "function", "function": {"name": "weather"}}]
        [choice] = client.chat.completions.create(model="fake", messages=HELLO, tools=tools).choices
        assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "weather")
        a, b, again = client.embeddings.create(model="fake", input=["a", "b", "a"]).data
        assert a.embedding == again.embedding != b.embedding
        assert sum(x * x for x in a.embedding) == pytest.approx(1)
        sounds = [b"\r\n\xff\x00", b"\n\xff\x00", b"\r\n\xff\x00"]
        a, b, again = [client.audio.transcriptions.create(model="fake", file=sound).text for sound in sounds]
        assert a == again != b
        with pytest.raises(openai.NotFoundError):
            client.audio.transcriptions.create(model="nobody", file=b"x")
        assert [model.id for model in client.models.list()] == ["fake", "pirate"]
    assert answer(engine, ASK | {"model": "pirate"}) != answer(engine)


def test_the_pooling_routes(launch):
    engine = launch().ready()
    vector = engine.ok("/v1/embeddings", {"input": "a"})["data"][0]["embedding"]
    assert engine.ok("/v2/embed", {"texts": ["a"]})["embeddings"]["float"] == [vector]
    assert engine.ok("/pooling", {"input": "a"})["data"][0]["data"] == vector
    assert sum(engine.ok("/classify", {"input": "a"})["data"][0]["probs"]) == pytest.approx(1)
    assert engine.ok("/v1/score", {"text_1": "a", "text_2": "a"})["data"][0]["score"] == pytest.approx(1)
    [best] = engine.ok("/v1/rerank", {"query": "b", "documents": ["a", "b", "c"], "top_n": 1})["results"]
    assert (best["index"], best["document"]["text"]) == (1, "b")


def test_only_the_routes_of_its_task_and_mode_exist(launch):
    engine = launch("--fake-task=embed", VLLM_SERVER_DEV_MODE="0").ready()
    assert engine.call("/v1/embeddings", {"input": "a"})[0] == 200
    assert {engine.call(path, ASK)[0] for path in (CHAT, "/v1/audio/transcriptions", "/sleep")} == {404}


def test_the_prefix_cache_is_bounded_and_dropped_at_sleep(launch):
    engine = launch("--fake-prefix-cache-blocks=3", "--fake-block-tokens=2").ready()

    def hits(prompt):
        before = engine.metric("prefix_cache_hits_total")
        engine.ok(COMPLETIONS, {"prompt": prompt})
        return engine.metric("prefix_cache_hits_total") - before

    assert [hits(prompt) for prompt in ("a b c d e", "a b c d f", "x y c d", "a b c d")] == [0, 4, 0, 2]
    engine.ok("/sleep", {})
    engine.ok("/wake_up", {})
    assert hits("a b c d") == 0


def test_failed_starts_say_why(launch):
    assert failure(launch("--fake-fail-start=No such model")) == (1, "No such model")
    assert failure(launch("--fake-nonsense=1")) == (
        2,
        "fake_server: error: unrecognized arguments: --fake-nonsense=1",
    )
    assert "World size (2)" in failure(launch("--tensor-parallel-size=2"))[1]


def test_level_2_gives_garbage_until_the_weights_are_reloaded(launch):
    engine = launch().ready()

    def outputs():
        return answer(engine, headers=PROBE), engine.ok("/v1/embeddings", {"input": "a"})["data"]

    right = outputs()
    engine.ok("/sleep?level=1", {})
    engine.ok("/sleep?level=2", {})
    assert state(engine)["level"] == 1
    engine.ok("/wake_up", {})
    assert outputs() == right
    engine.ok("/sleep?level=2", {})
    engine.ok("/wake_up", {})
    assert all(got != wanted for got, wanted in zip(outputs(), right, strict=True))
    engine.ok("/sleep?level=2", {})
    wake_with_reload(engine)
    assert outputs() == right
    assert {"level": 0, "sleeps": 3, "wakes": 3, "violations": []}.items() <= state(engine).items()


def test_a_broken_reload_and_a_failed_wake(launch):
    broken, failing = launch("--fake-broken-reload").ready(), launch("--fake-fail-wake").ready()
    for engine in (broken, failing):
        engine.ok("/sleep?level=2", {})
    wake_with_reload(broken)
    assert set(answer(broken)) == {"!"}
    assert failing.call("/wake_up", {})[0] == 500


def test_a_sleep_finishes_without_its_caller_and_misuse_is_recorded(launch, violations):
    engine = launch().ready()
    engine.send(CHAT, HELD)
    wait_for(lambda: state(engine)["held"])
    engine.core().suspend()
    caller = engine.send("/sleep", {})
    wait_for(lambda: "sleep with requests in flight: 1" in violations())
    caller.close()
    assert state(engine)["level"] == 0
    engine.core().resume()
    assert engine.ok("/is_sleeping") == {"is_sleeping": True}
    engine.send(CHAT, ASK)
    wait_for(lambda: "a request reached a sleeper" in violations())


def test_a_poisoned_prompt_kills_the_core(launch):
    engine = launch("--fake-crash-on=poison").ready()
    assert answer(engine)
    assert engine.call(COMPLETIONS, {"prompt": "some poison"})[0] == 500
    assert engine.call("/health")[0] == 503
    assert engine.process.wait(60) == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_hangs_until_the_callers_leave(launch, violations, send):
    engine = launch().ready()
    core, caller = engine.core().pid, engine.send(CHAT, HELD)
    wait_for(lambda: state(engine)["held"])
    send(engine.process.pid, signal.SIGTERM)
    wait_for(lambda: not alive(core) and "SIGTERM with requests in flight: 1" in violations())
    assert state(engine)["running"] == 1
    caller.close()
    assert engine.process.wait(60) == 0


def test_engines_take_turns_on_a_gpu(launch, violations):
    first = launch(share(0.9), "--enable-sleep-mode", "--tensor-parallel-size=2", gpus="0,1").ready()
    first.ok("/sleep", {})
    second = launch(share(0.9), gpus="1").ready()
    second.process.terminate()
    assert second.process.wait(60) == 0
    first.ok("/wake_up", {})
    first.ok("/sleep", {})
    assert not violations()

    code, line = failure(launch(share(0.96)))
    assert code == 1
    assert "Free memory on device cuda:0 (22.80/24.00 GiB) on startup is less than desired" in line
    without_sleep_mode = launch(share(0.5), gpus="1").ready()
    without_sleep_mode.ok("/sleep", {})
    assert first.call("/wake_up", {})[0] == 500
    assert violations().count("out of memory") == 2


def test_an_orphaned_core_holds_the_memory_even_while_loading(launch, violations, tmp_path):
    loading = launch(share(0.6), "--fake-start-s=600")
    wait_for(lambda: any(claim.read_text() for claim in tmp_path.glob("claim-*")))
    with pytest.raises(ConnectionRefusedError):
        loading.call("/health")
    launch().ready()
    assert "start overlaps another transition on GPU 0" in violations()

    core = loading.core()
    loading.process.kill()
    loading.process.wait()
    assert "Free memory on device" in failure(launch(share(0.6)))[1]
    core.kill()
    wait_for(lambda: not alive(core.pid))
    launch(share(0.6)).ready()


def test_a_sleep_fails_if_a_neighbour_takes_more_than_it_frees(launch, violations, tmp_path):
    large = launch(share(0.6), "--enable-sleep-mode").ready()
    large.ok("/sleep", {})
    small = launch(share(0.2), "--enable-sleep-mode").ready()
    small.core().suspend()
    sleeping = small.send("/sleep", {})
    wait_for(lambda: is_locked(tmp_path / "sleep-0"))

    large.ok("/wake_up", {})
    small.core().resume()

    reply = sleeping.getresponse()
    assert (reply.status, b"Memory usage increased after sleeping" in reply.read()) == (500, True)
    assert "wake overlaps a sleep on GPU 0" in violations()


def test_a_fixed_cache_leaves_the_graphs_outside_the_share(launch, violations):
    flags = share(0.5), "--fake-weights-gib=8", "--fake-activations-gib=1", "--fake-graphs-gib=1"
    first = launch(*flags).ready()
    assert "Available KV cache memory: 3.00 GiB" in first.log.read_text()
    assert "Extended KV cache to 2048 blocks (2.00 GiB)" in first.log.read_text()
    launch(*flags, "--kv-cache-memory-bytes=2G", gpus="1").ready()
    assert violations() == ""

    second = launch(*flags, "--kv-cache-memory-bytes=3G")

    assert "Free memory on device" in failure(second)[1]
    assert "it needs 13.00 GiB of a share of 12.00" in violations()
