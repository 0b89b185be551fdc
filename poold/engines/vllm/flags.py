"""The flags of vLLM that poold sets or reads."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from poold.engines.flags import LISTENING_ADVICE, count_of, flags_in, value_of
from poold.util.units import GIB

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
FOR_SEVERAL_HOSTS = dict.fromkeys(
    ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless", "--distributed-executor-backend"),
    "poold sets it for a model with hosts",
)
STAGES = "--pipeline-parallel-size", "-pp"
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def stages(args: Sequence[str]) -> int:
    """The parts into which the model's layers are cut, each on GPUs of its own."""
    return count_of(args, *STAGES) or 1


def copies(args: Sequence[str]) -> int:
    """The whole copies of the model that one engine runs, each on GPUs of its own."""
    return count_of(args, "--data-parallel-size", "-dp") or 1


def loads_other_weights(args: Sequence[str]) -> bool:
    """Whether the flags load adapters or a draft model. A wake from level 2 reloads only the main model's weights."""
    return any(flag.startswith(("--enable-lora", "--spec", "-sc")) for flag, _ in flags_in(args))


def has_one_server(args: Sequence[str]) -> bool:
    """vLLM refuses to change adapters at run time if it has several API servers."""
    return copies(args) == 1 and count_of(args, "--api-server-count", "-asc") <= 1


def is_given(args: Sequence[str], *spellings: str) -> bool:
    return value_of(args, *spellings) is not None


def size_of(args: Sequence[str], *spellings: str) -> int | None:
    """A number such as 40G. To vLLM, a capital letter is a power of 1,024 and a small one a power of 1,000."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", value_of(args, *spellings) or "")
    return min(int(float(found[1]) * _MULTIPLIERS[found[2]]), 1 << 50) if found else None


def cache_bytes(args: Sequence[str]) -> int | None:
    return size_of(args, "--kv-cache-memory-bytes", "--kv-cache-memory")


def offloaded_bytes(args: Sequence[str]) -> int:
    gib = re.fullmatch(r"\d{1,6}(\.\d*)?", value_of(args, "--cpu-offload-gb") or "")
    return int(float(gib[0]) * GIB) if gib else 0


def config_overrides(args: Sequence[str]) -> dict[str, Any]:
    return _table_of(args, "--hf-overrides")


def speculation(args: Sequence[str]) -> dict[str, Any]:
    return _table_of(args, "--speculative-config", "-sc")


def draft_model(args: Sequence[str]) -> str | None:
    model = speculation(args).get("model") or value_of(args, "--spec-model")
    return model if isinstance(model, str) and "/" in model else None


def shared_with_draft(args: Sequence[str]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags_in(args) if flag in ("--dtype", "--kv-cache-dtype")]


def _table_of(args: Sequence[str], *spellings: str) -> dict[str, Any]:
    """Such a flag is given as JSON, or key by key as in `--flag.key value`."""
    found: dict[str, Any] = {}
    for flag, text in flags_in(args):
        name, _, key = flag.partition(".")
        if name in spellings:
            value: Any = text
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
            found |= {key.replace("-", "_"): value} if key else value if isinstance(value, dict) else {}
    return found
