"""The flags of `llama-server` that poold sets or reads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from poold.engines.flags import LISTENING_ADVICE, count_of, flags_in, is_given, number_or_text, take_flags, value_of
from poold.engines.rules import NativeCommand
from poold.weights.quantisations import USUAL

_ADVICE = {
    "--model -m --model-url -mu --hf-repo -hf -hfr --hf-file -hff --docker-repo -dr": "set model_path or model_name",
    "--models-dir --models-preset": "register each model with poold",
    "--alias -a": "set alias",
    "--ctx-size -c": "set max_model_len",
    "--n-gpu-layers --gpu-layers -ngl": "set gpu_layers",
    "--tensor-split -ts --device -dev": "set gpu_id",
    "--sleep-idle-seconds": "set unload_after_s under sleep",
    "--api-key --api-key-file": "set api_keys under [router]",
    "--host --port --reuse-port --api-prefix --ssl-key-file --ssl-cert-file": LISTENING_ADVICE,
    "--webui --ui --path --tools --webui-mcp-proxy --ui-mcp-proxy": "poold relays only the inference routes",
}


RESERVED = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


_DEFAULT_SLOTS = 4
# Older builds do not know the word "all".
ALL_LAYERS = 999


_IN_ENV = {
    "N_PARALLEL": "--parallel",
    "CTX_SIZE": "--ctx-size",
    "N_GPU_LAYERS": "--n-gpu-layers",
    "N_PREDICT": "--n-predict",
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "CACHE_TYPE_K": "--cache-type-k",
    "CACHE_TYPE_V": "--cache-type-v",
    "N_CPU_MOE": "--n-cpu-moe",
    "OVERRIDE_TENSOR": "--override-tensor",
    "POOLING": "--pooling",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "MMPROJ": "--mmproj",
    "MMPROJ_URL": "--mmproj-url",
    "SPEC_DRAFT_MODEL": "--spec-draft-model",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "CHAT_TEMPLATE_FILE": "--chat-template-file",
}
_SWITCHES_IN_ENV = {
    "EMBEDDINGS": "embeddings",
    "RERANKING": "reranking",
    "KV_UNIFIED": "kv-unified",
    "CPU_MOE": "cpu-moe",
    "JINJA": "jinja",
    "MMPROJ_AUTO": "mmproj-auto",
}
_KEEP_IN_RAM = ("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe", "--override-tensor", "-ot")
_ON = ("1", "on", "true", "enabled")


def settings(env: Mapping[str, str], args: Sequence[str]) -> tuple[str, ...]:
    """The flags that llama-server's variables stand for, and then `args`, which override them."""
    given = {name.removeprefix("LLAMA_ARG_"): value for name, value in env.items() if name.startswith("LLAMA_ARG_")}
    words = [word for name, flag in _IN_ENV.items() if name in given for word in (flag, given[name])]
    for name, switch in _SWITCHES_IN_ENV.items():
        if name in given or f"NO_{name}" in given:
            words.append(f"--{switch}" if given.get(name) in _ON and f"NO_{name}" not in given else f"--no-{switch}")
    return *words, *args


def task_path(args: Sequence[str]) -> str:
    """The inference route that a server with these flags answers."""
    if is_given(args, "--rerank", "--reranking") or value_of(args, "--pooling") == "rank":
        return "/v1/rerank"
    return "/v1/embeddings" if is_given(args, "--embedding", "--embeddings") else "/v1/completions"


def embeds(args: Sequence[str]) -> bool:
    return task_path(args) != "/v1/completions"


def uses_jinja(args: Sequence[str]) -> bool:
    return _last_of(args, "--jinja", "--no-jinja") != "--no-jinja"


def downloads(args: Sequence[str]) -> bool:
    """Whether the server itself fetches a draft, a projector or a vocoder."""
    return any(re.match(r"--hf-|-hf|--spec-draft-hf|--mmproj-url|-mmu", flag) for flag, _ in flags_in(args))


def output_limit(args: Sequence[str]) -> int:
    """That of a request which sets none. It is -1 if there is no limit."""
    return count_of(args, "--n-predict", "--predict", "-n") or -1


def _last_of(args: Sequence[str], *spellings: str) -> str | None:
    return next((flag for flag, _ in reversed(list(flags_in(args))) if flag in spellings), None)


def slots(args: Sequence[str]) -> int:
    """The requests that llama-server runs at once."""
    return _parallel(args) or _DEFAULT_SLOTS


def contexts(args: Sequence[str]) -> int:
    """The number of contexts in the cache. Slots share one, unless `--parallel` divides the cache among them."""
    is_shared = _last_of(args, "--kv-unified", "-kvu", "--no-kv-unified", "-no-kvu") in ("--kv-unified", "-kvu")
    return 1 if is_shared else _parallel(args) or 1


def _parallel(args: Sequence[str]) -> int:
    return count_of(args, "--parallel", "-np")


def keeping_in_ram(args: Sequence[str]) -> tuple[str, ...]:
    """The flags that keep some tensors of a GPU's layers off it."""
    return tuple(flag for flag, _ in flags_in(args) if flag in _KEEP_IN_RAM)


def chooses_projector(args: Sequence[str]) -> bool:
    return is_given(args, "--mmproj", "-mm", "--mmproj-url", "-mmu", "--no-mmproj", "--no-mmproj-auto")


_AS_FIELDS = {
    flag: name
    for name, spellings in {
        "model_path": "--model -m",
        "model_name": "--hf-repo -hf -hfr",
        "file": "--hf-file -hff",
        "context": "--ctx-size -c",
        "layers": "--n-gpu-layers --gpu-layers -ngl",
        "--api-key": "--api-key --api-key-file",
        "set by poold": "--host --port --alias -a",
    }.items()
    for flag in spellings.split()
}


def native_command(argv: Sequence[str]) -> NativeCommand | None:
    if not Path(argv[0]).name.startswith("llama-server"):
        return None
    taken, args = take_flags(argv[1:], _AS_FIELDS)
    given = {name: " ".join(values) for name, values in taken.items()}
    fields: dict[str, Any] = {"args": args}
    if repository := given.get("model_name"):
        repository, _, quantisation = repository.partition(":")
        fields["model_name"] = f"{repository}:{Path(given.get('file', '')).name or quantisation or USUAL}"
    elif "model_path" in given:
        fields["model_path"] = given["model_path"]
    if context := number_or_text(given.get("context", "0")):
        fields["max_model_len"] = context // contexts(args) if isinstance(context, int) else context
    if isinstance(layers := number_or_text(given.get("layers", "all")), int) and layers < ALL_LAYERS:
        fields["gpu_layers"] = layers
    runtime = {} if argv[0] == "llama-server" else {"command": [argv[0]]}
    return NativeCommand(fields, runtime, ("--api-key",) * ("--api-key" in taken), keeping_in_ram(args))
