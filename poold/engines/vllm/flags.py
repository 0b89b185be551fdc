"""The flags of vLLM that poold sets or reads."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from poold.engines.flags import LISTENING_ADVICE, count_of, flags_in, is_given, value_of
from poold.engines.vllm.names import SHORT_CACHE_FLAG, Flag
from poold.util.units import GIB

# The flags that poold sets itself, each with what to do instead.
RESERVED: dict[str, str] = {
    Flag.MODEL: "set model_name or model_path",
    Flag.SERVED_MODEL_NAME: "set alias",
    Flag.GPU_MEMORY_UTILIZATION: "set gpu_memory_utilization or memory_gib",
    Flag.TENSOR_PARALLEL_SIZE: "set tensor_parallel_size",
    Flag.TP: "set tensor_parallel_size",
    Flag.MAX_MODEL_LEN: "set max_model_len",
    Flag.LORA_MODULES: "set loras",
    Flag.ENABLE_SLEEP_MODE: "poold turns it on, unless sleep.enabled is false",
    Flag.NO_ENABLE_SLEEP_MODE: "set sleep.enabled to false",
    Flag.API_KEY: "set api_keys under [router]",
    Flag.HOST: LISTENING_ADVICE,
    Flag.PORT: LISTENING_ADVICE,
    Flag.UDS: LISTENING_ADVICE,
    Flag.SSL_CERTFILE: LISTENING_ADVICE,
    Flag.SSL_KEYFILE: LISTENING_ADVICE,
}
FOR_SEVERAL_HOSTS: dict[str, str] = dict.fromkeys(
    (Flag.NNODES, Flag.NODE_RANK, Flag.MASTER_ADDR, Flag.MASTER_PORT, Flag.HEADLESS, Flag.DISTRIBUTED_EXECUTOR_BACKEND),
    "poold sets it for a model with hosts",
)
STAGES = Flag.PIPELINE_PARALLEL_SIZE, Flag.PP
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def stages(args: Sequence[str]) -> int:
    """The parts into which the model's layers are cut, each on GPUs of its own."""
    return count_of(args, *STAGES) or 1


def copies(args: Sequence[str]) -> int:
    """The whole copies of the model that one engine runs, each on GPUs of its own."""
    return count_of(args, Flag.DATA_PARALLEL_SIZE, Flag.DP) or 1


def speculates(args: Sequence[str]) -> bool:
    # Several flags for it begin so.
    return any(flag.startswith((Flag.SPEC_MODEL.removesuffix("-model"), Flag.SC)) for flag, _ in flags_in(args))


def drafts_from_own_weights(args: Sequence[str]) -> bool:
    """Whether it speculates with layers for multi-token prediction in the model's own files."""
    table = speculation(args)
    return str(table.get("method")).endswith("mtp") and not (table.get("model") or is_given(args, Flag.SPEC_MODEL))


def in_config_file(args: Sequence[str]) -> list[str]:
    """The flags that a file given as --config sets. This blocks. vLLM itself says what is wrong with a bad file."""
    with suppress(OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        if path := value_of(args, Flag.CONFIG):
            return [f"--{key}={value}" for key, value in dict(yaml.safe_load(Path(path).read_bytes())).items()]
    return []


def has_one_server(args: Sequence[str]) -> bool:
    """vLLM refuses to change adapters at run time if it has several API servers."""
    return copies(args) == 1 and count_of(args, Flag.API_SERVER_COUNT, Flag.ASC) <= 1


def size_of(args: Sequence[str], *spellings: str) -> int | None:
    """A number such as 40G. To vLLM, a capital letter is a power of 1,024 and a small one a power of 1,000."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", value_of(args, *spellings) or "")
    return min(int(float(found[1]) * _MULTIPLIERS[found[2]]), 1 << 50) if found else None


def cache_bytes(args: Sequence[str]) -> int | None:
    return size_of(args, Flag.KV_CACHE_MEMORY_BYTES, SHORT_CACHE_FLAG)


def offloaded_bytes(args: Sequence[str]) -> int:
    gib = re.fullmatch(r"\d{1,6}(\.\d*)?", value_of(args, Flag.CPU_OFFLOAD_GB) or "")
    return int(float(gib[0]) * GIB) if gib else 0


def config_overrides(args: Sequence[str]) -> dict[str, Any]:
    return _table_of(args, Flag.HF_OVERRIDES)


def speculation(args: Sequence[str]) -> dict[str, Any]:
    return _table_of(args, Flag.SPECULATIVE_CONFIG, Flag.SC)


def draft_model(args: Sequence[str]) -> str | None:
    model = speculation(args).get("model") or value_of(args, Flag.SPEC_MODEL)
    return model if isinstance(model, str) and "/" in model else None


def shared_with_draft(args: Sequence[str]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags_in(args) if flag in (Flag.DTYPE, Flag.KV_CACHE_DTYPE)]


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
