"""Reading an engine's command-line flags the way that the engine will."""

from collections.abc import Iterator, Sequence

_LISTENING = "poold chooses where and how its engines listen"

# The flags that poold sets itself, each with what to do instead.
RESERVED_VLLM_FLAGS = {
    "--model": "set model_name or model_path",
    "--served-model-name": "set alias",
    "--gpu-memory-utilization": "set gpu_memory_utilization or memory_gib",
    "--tensor-parallel-size": "set tensor_parallel_size",
    "-tp": "set tensor_parallel_size",
    "--max-model-len": "set max_model_len",
    "--lora-modules": "set loras",
    "--enable-sleep-mode": "poold turns it on wherever it works",
    "--no-enable-sleep-mode": "set always_on, or the times under sleep",
    "--api-key": "set api_keys under [router]",
    "--host": _LISTENING,
    "--port": _LISTENING,
    "--uds": _LISTENING,
    "--ssl-certfile": _LISTENING,
    "--ssl-keyfile": _LISTENING,
}

_LLAMACPP_ADVICE = {
    "--model -m --model-url -mu --hf-repo -hf -hfr --hf-file -hff --docker-repo -dr": "set model_path",
    "--models-dir --models-preset": "register each model with poold",
    "--alias -a": "set alias",
    "--ctx-size -c": "set max_model_len",
    "--n-gpu-layers --gpu-layers -ngl": "set gpu_layers",
    "--tensor-split -ts --device -dev": "set gpu_id",
    "--sleep-idle-seconds": "set unload_after_s under sleep",
    "--api-key --api-key-file": "set api_keys under [router]",
    "--host --port --reuse-port --api-prefix --ssl-key-file --ssl-cert-file": _LISTENING,
    "--webui --ui --path --tools --webui-mcp-proxy --ui-mcp-proxy": "poold relays only the inference routes",
}
RESERVED_LLAMACPP_FLAGS = {flag: advice for flags, advice in _LLAMACPP_ADVICE.items() for flag in flags.split()}
_LLAMACPP_DEFAULT_SLOTS = 4


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with what may be its value. Engines take `--a_b=c` for `--a-b c`."""
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("-"):
            flag, equals, value = arg.partition("=")
            yield flag.replace("_", "-"), value if equals else following


def value_of(args: Sequence[str], *spellings: str) -> str | None:
    values = [value for flag, value in _flags(args) if flag in spellings]
    return values[-1] if values else None


def first_reserved(args: Sequence[str], reserved: dict[str, str], *, abbreviated: bool = True) -> str | None:
    for flag, _ in _flags(args):
        for known in reserved:
            # argparse accepts any unambiguous beginning of a long flag.
            if flag == known or (abbreviated and len(flag) > 2 and flag.startswith("--") and known.startswith(flag)):
                return known
    return None


def vllm_stages(args: Sequence[str]) -> int:
    """The parts into which the model's layers are cut, each on GPUs of its own."""
    return _count(args, "--pipeline-parallel-size", "-pp") or 1


def vllm_copies(args: Sequence[str]) -> int:
    """The whole copies of the model that one engine runs, each on GPUs of its own."""
    return _count(args, "--data-parallel-size", "-dp") or 1


def vllm_loads_other_weights(args: Sequence[str]) -> bool:
    """Adapters or a draft model. A wake from level 2 reloads only the main model's."""
    return any(flag.startswith(("--enable-lora", "--spec", "-sc")) for flag, _ in _flags(args))


def llamacpp_slots(args: Sequence[str]) -> int:
    """The requests that llama-server runs at once."""
    return _parallel(args) or _LLAMACPP_DEFAULT_SLOTS


def llamacpp_contexts(args: Sequence[str]) -> int:
    """Its slots share one context, unless their number is given: then it divides its context among them."""
    return 1 if value_of(args, "--kv-unified", "-kvu") is not None else _parallel(args) or 1


def _parallel(args: Sequence[str]) -> int:
    return _count(args, "--parallel", "-np")


def _count(args: Sequence[str], *spellings: str) -> int:
    value = value_of(args, *spellings) or ""
    return int(value) if value.isdecimal() and len(value) < 6 else 0
