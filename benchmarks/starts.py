"""A cold start of real vLLM, from a request to its first token: through poold's standby, and by a plain launch.

The plain launch is vLLM alone, with the command line and the environment that poold would give it. It is asked for its
token as soon as it listens, so it pays for none of poold's checks. Then both engines are asked in turn on their own
ports, to see whether a forked one generates as fast.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import aiohttp

from benchmarks.support import harness
from benchmarks.support.harness import median_ratio, poold, progress
from benchmarks.throughput import MODEL, tokens_a_second
from poold.domain import codec
from poold.domain.models.allocation import Allocation
from poold.engines.vllm.command import vllm_command
from poold.engines.vllm.config import Runtime
from poold.engines.vllm.install import find_package
from poold.models.spec import ModelSpec
from tests.support.pool import Stream, say
from tests.support.programs import vllm_python
from tests.support.real import START_TIMEOUT_S, real_spec
from tests.support.waiting import free_port, until

STANDBY, PLAIN = "poold, from its standby", "a plain launch"
ROUNDS = 16
# No variable of the tests' is set, so that the engine has its usual three processes.
SPEC = real_spec(MODEL, max_model_len=1024, env={})


@contextmanager
def plain_launch(port, log):
    program = find_package(Runtime(python=vllm_python()), os.environ).program
    spec = codec.read(SPEC | {"alias": MODEL}, ModelSpec)
    command = vllm_command(program, spec, Allocation(fraction=0.2, max_model_len=1024), port)
    env = command.default_env | dict(os.environ) | command.env | {"CUDA_VISIBLE_DEVICES": ""}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with log.open("ab") as output:
        engine = subprocess.Popen(command.argv, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        yield
    finally:
        engine.terminate()
        with suppress(subprocess.TimeoutExpired):
            engine.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)


async def first_token(session, url):
    request = {"model": MODEL, "messages": say("Hello"), "max_tokens": 1, "stream": True}
    with suppress(aiohttp.ClientConnectorError):
        async with session.post(url + "/v1/chat/completions", json=request, headers=harness.AUTHORIZATION) as reply:
            return (await Stream(reply).rest()).text
    return None


async def measure(options, folder, report):
    seconds, rates = {STANDBY: [], PLAIN: []}, {STANDBY: [], PLAIN: []}
    tables = {"env": {"CUDA_VISIBLE_DEVICES": ""}, "vllm": {"python": vllm_python()}, "models": {MODEL: SPEC}}
    async with poold(folder, "real", **tables) as node:

        async def time_start(name, url):
            began = time.monotonic()
            await until(lambda: first_token(node.session, url), START_TIMEOUT_S, every=0.004)
            seconds[name].append(time.monotonic() - began)
            progress(f"{name}: {seconds[name][-1]:.1f} s")

        async def compare_rates(ports):
            for turn in range(1 + ROUNDS):
                for name in (STANDBY, PLAIN)[:: 1 if turn % 2 else -1]:
                    url, key = f"http://127.0.0.1:{ports[name]}", node.engine_key(ports[name])
                    rate = await tokens_a_second(node.session, url, key)
                    # The first round warms both up.
                    rates[name] += [rate] if turn else []
                    progress(f"{name}: {rate:.1f} tokens a second")

        await node.running(MODEL, timeout=START_TIMEOUT_S)
        for _ in range(options.repeats):
            await node.admin(MODEL, "sleep", {"level": 3})
            with plain_launch(port := free_port(), folder / "plain.log"):
                await time_start(PLAIN, f"http://127.0.0.1:{port}")
            await time_start(STANDBY, node.url())
        with plain_launch(port := free_port(), folder / "plain.log"):
            await until(lambda: first_token(node.session, f"http://127.0.0.1:{port}"), START_TIMEOUT_S)
            await compare_rates({PLAIN: port, STANDBY: (await node.instance(MODEL))["port"]})
        standby_mb = (await node.get("/info", role="worker"))["standby_bytes"] / 1e6
    columns = {"Seconds to the first token": seconds, "Tokens a second after that": rates}
    medians = {title: {name: statistics.median(runs) for name, runs in by.items()} for title, by in columns.items()}
    report.table(f"{MODEL}, beside a standby of {standby_mb:.0f} MB", medians, plot=False)
    report.target("Tokens a second, forked to plain", median_ratio(rates[STANDBY], rates[PLAIN]), least=0.95)
    report.target("A plain launch, times poold's start", median_ratio(seconds[PLAIN], seconds[STANDBY]), least=5)


def main(argv=None):
    return harness.run("starts", measure, harness.parser_for(__doc__, repeats=3).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
