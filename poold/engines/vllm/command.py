"""vLLM's command line and environment."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from poold.domain.models.allocation import Allocation
from poold.domain.models.spec import Spec, is_hub_id
from poold.engines.base import Command, Rendezvous
from poold.engines.flags import first_reserved, is_given, number_or_text, take_flags, value_of
from poold.engines.rules import NativeCommand
from poold.engines.vllm.flags import STAGES, has_one_server, size_of
from poold.engines.vllm.guard import poold_guard
from poold.engines.vllm.install import as_serve
from poold.engines.vllm.names import Flag, Module, Variable
from poold.util.home import expand_home

GUARD_FOLDER = str(Path(poold_guard.__file__).parent)
MOST_SEQUENCES = 1024
"""vLLM's own default on the largest GPUs."""
_POOLED_SEQUENCES = 256
_POOLING_TASKS = ("embeddings", "rerank", "classification")


def vllm_command(program: tuple[str, ...], spec: Spec, allocation: Allocation, port: int, ranks: int = 1) -> Command:
    """`ranks` is the tensor parallel size."""
    gpus = allocation.gpus
    argv = [*program, expand_home(spec.source), Flag.SERVED_MODEL_NAME, spec.alias]
    if spec.loras:
        argv += [] if is_given(spec.args, Flag.ENABLE_LORA) else [Flag.ENABLE_LORA]
        argv += [Flag.LORA_MODULES, *(f"{name}={expand_home(path)}" for name, path in spec.loras.items())]
    argv += [Flag.HOST, "127.0.0.1", Flag.PORT, str(port), Flag.GPU_MEMORY_UTILIZATION, f"{allocation.fraction:g}"]
    if gpus:
        # On a CPU, vLLM refuses to start with sleep mode.
        argv += [Flag.TENSOR_PARALLEL_SIZE, str(ranks)]
        argv += [Flag.ENABLE_SLEEP_MODE] if spec.sleep.enabled else []
    if allocation.max_model_len:
        argv += [Flag.MAX_MODEL_LEN, str(allocation.max_model_len)]
    if allocation.cache_bytes:
        argv += [Flag.KV_CACHE_MEMORY_BYTES, str(allocation.cache_bytes)]
    forced, defaults = vllm_environment(on_gpus=bool(gpus))
    if (folder := value_of(spec.args, Flag.DOWNLOAD_DIR)) and "HF_HUB_CACHE" not in spec.env:
        # vLLM looks in --download-dir only for the weights. Offline, it would not find the config and tokenizer there.
        forced["HF_HUB_CACHE"] = folder
    if spec.loras and has_one_server(spec.args):
        forced[Variable.ALLOW_RUNTIME_LORA_UPDATING] = "1"
    return Command((*argv, *spec.args), forced, defaults)


def default_flags(args: Sequence[str], sequences: int, task: str, seed: int) -> list[str]:
    """poold's values for the flags that `args` leave to vLLM, whose own defaults do not suit a pool."""
    if task in _POOLING_TASKS:
        # One request holds many texts, and each is a sequence.
        sequences = max(sequences, _POOLED_SEQUENCES)
    # vLLM refuses more sequences than tokens in a step.
    sequences = min(sequences, MOST_SEQUENCES, size_of(args, Flag.MAX_NUM_BATCHED_TOKENS) or sequences)
    # With its own seed, which is 0, every engine would draw the same "random" text.
    values = {Flag.MAX_NUM_SEQS: sequences, Flag.SEED: seed}
    flags = [word for flag, value in values.items() if not first_reserved(args, [flag]) for word in (flag, str(value))]
    # Otherwise no reply says how many of its prompt's tokens were cached.
    is_chosen = first_reserved(args, [Flag.ENABLE_PROMPT_TOKENS_DETAILS, Flag.NO_ENABLE_PROMPT_TOKENS_DETAILS])
    return flags if is_chosen else [*flags, Flag.ENABLE_PROMPT_TOKENS_DETAILS]


def member_command(command: Command, spec: Spec, allocation: Allocation, place: Rendezvous, stages: int) -> Command:
    argv = [*as_serve(command.argv), Flag.NNODES, str(spec.hosts), Flag.NODE_RANK, str(place.rank)]
    argv += [Flag.MASTER_ADDR, place.leader, Flag.MASTER_PORT, str(place.port), Flag.DISTRIBUTED_EXECUTOR_BACKEND, "mp"]
    if not is_given(spec.args, *STAGES):
        # On a CPU, vLLM's pipeline dies at its first request.
        argv += [STAGES[0], str(stages)] if allocation.gpus else [Flag.TENSOR_PARALLEL_SIZE, str(spec.hosts)]
    defaults: dict[str, str] = {Variable.HOST_IP: place.own_address}
    if place.interface:
        defaults |= {"GLOO_SOCKET_IFNAME": place.interface, "NCCL_SOCKET_IFNAME": place.interface}
    argv += [Flag.HEADLESS] if place.rank else []
    return evolve(command, argv=tuple(argv), default_env=command.default_env | defaults)


def guarded_command(command: Command, key: str) -> Command:
    """The last middleware is the first to see a request."""
    argv = *command.argv, Flag.MIDDLEWARE, "poold_guard.RequireKey"
    return evolve(command, argv=argv, env=command.env | {poold_guard.KEY_VARIABLE: key})


def path_to_guard(environ: Mapping[str, str]) -> dict[str, str]:
    """An engine on a socket gets it too, so that one standby serves both kinds."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, (environ.get("PYTHONPATH"), GUARD_FOLDER)))}


def vllm_environment(*, on_gpus: bool) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that poold forces on every vLLM, and those that it sets by default."""
    defaults: dict[str, str] = {Variable.NO_USAGE_STATS: "1", Variable.HOST_IP: "127.0.0.1", "PYTHONUNBUFFERED": "1"}
    # That front end has other routes.
    defaults[Variable.USE_RUST_FRONTEND] = "0"
    if not on_gpus:
        # Otherwise every engine pins itself to the same cores.
        defaults[Variable.CPU_OMP_THREADS_BIND] = "nobind"
    # Stored responses are never freed, and no route of poold's could read them.
    return {Variable.SERVER_DEV_MODE: "1", Variable.ENABLE_RESPONSES_API_STORE: "0"}, defaults


_AS_FIELDS: dict[str, str] = {
    Flag.MODEL: "model",
    Flag.GPU_MEMORY_UTILIZATION: "gpu_memory_utilization",
    Flag.TENSOR_PARALLEL_SIZE: "tensor_parallel_size",
    Flag.TP: "tensor_parallel_size",
    Flag.MAX_MODEL_LEN: "max_model_len",
    Flag.LORA_MODULES: "loras",
    Flag.API_KEY: Flag.API_KEY,
    **dict.fromkeys((Flag.HOST, Flag.PORT, Flag.SERVED_MODEL_NAME, Flag.ENABLE_SLEEP_MODE), "set by poold"),
}


def native_command(argv: Sequence[str]) -> NativeCommand | None:
    program, *words = argv
    if Path(program).name == "vllm" and words[:1] == ["serve"]:
        python, words = str(Path(program).with_name("python")), words[1:]
    elif words[:2] == ["-m", Module.API_SERVER]:
        python, words = program, words[2:]
    else:
        return None
    taken, args = take_flags(words if words[:1] and words[0].startswith("-") else [Flag.MODEL, *words], _AS_FIELDS)
    if len(sources := taken.get("model", [])) != 1:
        return None
    is_path = sources[0].startswith(("/", "~", ".")) or not is_hub_id(sources[0])
    fields: dict[str, Any] = {"model_path" if is_path else "model_name": sources[0], "args": args}
    for name in taken.keys() & {"gpu_memory_utilization", "tensor_parallel_size"}:
        fields[name] = number_or_text(" ".join(taken[name]))
    if context := size_of(words, Flag.MAX_MODEL_LEN):
        fields["max_model_len"] = context
    fields["loras"] = {name: source for name, _, source in (each.partition("=") for each in taken.get("loras", ()))}
    return NativeCommand(
        fields, {"python": python} if "/" in program else {}, (Flag.API_KEY,) * (Flag.API_KEY in taken)
    )
