"""vLLM's command line and environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from poold.config.loading import expand_home
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec, is_hub_id
from poold.engines.base import Command, NativeCommand, Rendezvous
from poold.engines.flags import number_in, take_flags, value_of
from poold.engines.vllm.flags import STAGES, has_one_server, is_given, size_of
from poold.engines.vllm.install import as_serve


def vllm_command(program: tuple[str, ...], spec: ModelSpec, allocation: Allocation, port: int) -> Command:
    gpus = allocation.gpus
    argv = [*program, expand_home(spec.source), "--served-model-name", spec.alias]
    if spec.loras:
        argv += [] if is_given(spec.args, "--enable-lora") else ["--enable-lora"]
        argv += ["--lora-modules", *(f"{name}={expand_home(path)}" for name, path in spec.loras.items())]
    argv += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--gpu-memory-utilization",
        f"{allocation.fraction:g}",
    ]
    if gpus:
        # On a CPU, vLLM refuses to start with sleep mode.
        argv += ["--tensor-parallel-size", str(spec.tensor_parallel_on(len(gpus))), "--enable-sleep-mode"]
    if allocation.max_model_len:
        argv += ["--max-model-len", str(allocation.max_model_len)]
    if allocation.max_requests and not is_given(spec.args, "--max-num-seqs"):
        argv += ["--max-num-seqs", str(allocation.max_requests)]
    if allocation.cache_bytes:
        argv += ["--kv-cache-memory-bytes", str(allocation.cache_bytes)]
    forced, defaults = vllm_environment(on_gpus=bool(gpus))
    if (folder := value_of(spec.args, "--download-dir")) and "HF_HUB_CACHE" not in spec.env:
        # vLLM looks in --download-dir only for the weights. Offline, it would not find the config and tokenizer there.
        forced["HF_HUB_CACHE"] = folder
    if spec.loras and has_one_server(spec.args):
        forced["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    # This comes last, so that it wins over a branch in args. vLLM also reloads its weights from this commit.
    revision = ("--revision", spec.revision) if spec.revision else ()
    return Command((*argv, *spec.args, *revision), forced, defaults)


def member_command(command: Command, spec: ModelSpec, allocation: Allocation, place: Rendezvous) -> Command:
    argv = [*as_serve(command.argv), "--nnodes", str(spec.hosts), "--node-rank", str(place.rank)]
    argv += ["--master-addr", place.leader, "--master-port", str(place.port), "--distributed-executor-backend", "mp"]
    if not is_given(spec.args, *STAGES):
        # On a CPU, vLLM's pipeline dies at its first request.
        argv += [STAGES[0], str(spec.tensor_groups)] if allocation.gpus else ["--tensor-parallel-size", str(spec.hosts)]
    defaults = {"VLLM_HOST_IP": place.own_address}
    if place.interface:
        defaults |= {"GLOO_SOCKET_IFNAME": place.interface, "NCCL_SOCKET_IFNAME": place.interface}
    argv += ["--headless"] if place.rank else []
    return evolve(command, argv=tuple(argv), default_env=command.default_env | defaults)


def vllm_environment(*, on_gpus: bool) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that poold forces on every vLLM, and those that it sets by default."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
    if not on_gpus:
        # Otherwise every engine pins itself to the same cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # Stored responses are never freed, and no route of poold's could read them.
    return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "0"}, defaults


_AS_FIELDS = {
    "--model": "model",
    "--gpu-memory-utilization": "gpu_memory_utilization",
    "--tensor-parallel-size": "tensor_parallel_size",
    "-tp": "tensor_parallel_size",
    "--max-model-len": "max_model_len",
    "--lora-modules": "loras",
    "--api-key": "--api-key",
    **dict.fromkeys(("--host", "--port", "--served-model-name", "--enable-sleep-mode"), "set by poold"),
}


def native_command(argv: Sequence[str]) -> NativeCommand | None:
    program, *words = argv
    if Path(program).name == "vllm" and words[:1] == ["serve"]:
        python, words = str(Path(program).with_name("python")), words[1:]
    elif words[:2] == ["-m", "vllm.entrypoints.openai.api_server"]:
        python, words = program, words[2:]
    else:
        return None
    taken, args = take_flags(words if words[:1] and words[0].startswith("-") else ["--model", *words], _AS_FIELDS)
    if len(sources := taken.get("model", [])) != 1:
        return None
    is_path = sources[0].startswith(("/", "~", ".")) or not is_hub_id(sources[0])
    fields: dict[str, Any] = {"model_path" if is_path else "model_name": sources[0], "args": args}
    for name in taken.keys() & {"gpu_memory_utilization", "tensor_parallel_size"}:
        fields[name] = number_in(" ".join(taken[name]))
    if context := size_of(words, "--max-model-len"):
        fields["max_model_len"] = context
    fields["loras"] = {name: source for name, _, source in (each.partition("=") for each in taken.get("loras", ()))}
    return NativeCommand(fields, {"python": python} if "/" in program else {}, ("--api-key",) * ("--api-key" in taken))
