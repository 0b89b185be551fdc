"""The flags of vLLM that poold sets or reads."""

from collections.abc import Sequence

from poold.engines.flags import LISTENING_ADVICE, count_of, flags_in

# The flags that poold sets itself, each with what to do instead.
RESERVED = {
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
    "--host": LISTENING_ADVICE,
    "--port": LISTENING_ADVICE,
    "--uds": LISTENING_ADVICE,
    "--ssl-certfile": LISTENING_ADVICE,
    "--ssl-keyfile": LISTENING_ADVICE,
}


def stages(args: Sequence[str]) -> int:
    """The parts into which the model's layers are cut, each on GPUs of its own."""
    return count_of(args, "--pipeline-parallel-size", "-pp") or 1


def copies(args: Sequence[str]) -> int:
    """The whole copies of the model that one engine runs, each on GPUs of its own."""
    return count_of(args, "--data-parallel-size", "-dp") or 1


def loads_other_weights(args: Sequence[str]) -> bool:
    """Whether the flags load adapters or a draft model. A wake from level 2 reloads only the main model's weights."""
    return any(flag.startswith(("--enable-lora", "--spec", "-sc")) for flag, _ in flags_in(args))
