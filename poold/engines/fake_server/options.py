"""The command line: the flags of vLLM that matter here, and the fake's own."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec

GIB = 1 << 30
UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": GIB}


class Options(argparse.Namespace):
    model: str
    served_model_name: list[str]
    host: str
    port: int
    uds: str | None
    middleware: list[str]
    gpu_memory_utilization: float
    tensor_parallel_size: int
    max_model_len: int
    kv_cache_memory_bytes: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_sleep_mode: bool
    enable_lora: bool
    lora_modules: list[tuple[str, str]]
    max_lora_rank: int
    pipeline_parallel_size: int
    nnodes: int
    master_addr: str
    master_port: int
    headless: bool
    fake_response: str | None
    fake_delay_ms: float
    fake_token_ms: float
    fake_first_token_ms: float
    fake_tokens_per_event: int
    fake_start_s: float
    fake_sleep_s: float
    fake_wake_s: float
    fake_reload_s: float
    fake_stop_s: float
    fake_health_s: float
    fake_fail_start: str | None
    fake_broken_reload: bool
    fake_fail_wake: bool
    fake_crash_on: str | None
    fake_open: bool
    fake_reasoning: bool
    fake_small_cache: bool
    fake_task: str | None
    fake_prefix_cache_blocks: int
    fake_block_tokens: int
    fake_residue_gib: float
    fake_weights_gib: float | None
    fake_activations_gib: float | None
    fake_graphs_gib: float | None


def parse(argv: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(prog="fake_server", allow_abbrev=False, epilog="Other flags are ignored.")
    add = parser.add_argument
    add("--model", default="fake")
    add("--served-model-name", nargs="+")
    add("--host", default="")
    add("--port", type=int, default=8000)
    add("--uds")
    add("--middleware", type=importable, action="append", default=[])
    add("--gpu-memory-utilization", type=fraction, default=1.0)
    add("--tensor-parallel-size", type=positive, default=1)
    add("--max-model-len", type=lambda text: 131_072 if text == "-1" else positive(text), default=131_072)
    add("--kv-cache-memory-bytes", "--kv-cache-memory", type=size)
    add("--max-num-seqs", type=positive, default=1)
    add("--max-num-batched-tokens", type=size, default=2048)
    add("--enable-sleep-mode", action="store_true")
    add("--enable-lora", action="store_true")
    add("--lora-modules", type=lora_module, nargs="+", default=[])
    add("--max-lora-rank", type=positive, default=16)
    add("--pipeline-parallel-size", "-pp", type=positive, default=1)
    add("--nnodes", type=positive, default=1)
    add("--master-addr", default="127.0.0.1")
    add("--master-port", type=int, default=29501)
    add("--headless", action="store_true")
    add("--fake-response", help="Reply with this text.")
    add("--fake-delay-ms", type=float, default=0.0, help="The time of a whole reply.")
    add("--fake-token-ms", type=float, default=0.0, help="Added to each token.")
    add("--fake-first-token-ms", type=float, default=0.0, help="Added before the first token.")
    for step in ("start", "sleep", "wake", "reload", "stop", "health"):
        add(f"--fake-{step}-s", type=float, default=0.0, help="The time of this step.")
    add("--fake-fail-start", metavar="MESSAGE", help="Log the message and exit with code 1.")
    add("--fake-fail-wake", action="store_true", help="Answer every wake with 500.")
    add("--fake-broken-reload", action="store_true", help="Return garbage after level 2, even after a reload.")
    add("--fake-crash-on", metavar="WORD", help="Kill the core when a prompt contains the word.")
    add("--fake-open", action="store_true", help="Ask for no key.")
    add("--fake-reasoning", action="store_true", help="Begin replies with three reasoning tokens.")
    add("--fake-small-cache", action="store_true", help="Count each request as preempted.")
    add("--fake-tokens-per-event", type=positive, default=1, help="The tokens in each event of a stream.")
    add("--fake-task", choices=["generate", "embed", "transcribe", "realtime"], help="Serve only this task's routes.")
    add("--fake-prefix-cache-blocks", type=int, default=0, help="The size of an LRU prefix cache.")
    add("--fake-block-tokens", type=positive, default=16, help="The tokens in each of its blocks. Default: 16.")
    add("--fake-residue-gib", type=float, default=1.2, help="What it holds while it sleeps. Default: 1.2.")
    add("--fake-weights-gib", type=float, help="With this, it logs its memory as vLLM does on a GPU.")
    for part in ("activations", "graphs"):
        add(f"--fake-{part}-gib", type=float, help="A further part of that memory. Default: at most 0.5.")

    options, others = parser.parse_known_args(argv, Options())
    if unknown := [flag for flag in others if flag.startswith("--fake-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.max_num_seqs > options.max_num_batched_tokens:
        parser.error("max_num_batched_tokens must be greater than or equal to max_num_seqs")
    options.served_model_name = options.served_model_name or [options.model]
    if not options.enable_lora:
        options.lora_modules = []
    return options


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError(text)
    return float(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    return int(float(text[:-1]) * UNITS[text[-1]]) if text[-1:] in UNITS else int(text)


def importable(text: str) -> str:
    if not find_spec(text.rpartition(".")[0]):
        raise ValueError(text)
    return text


def lora_module(text: str) -> tuple[str, str]:
    name, path = text.split("=", 1)
    return name, path
