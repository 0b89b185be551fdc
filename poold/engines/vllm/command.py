"""vLLM's command line and environment."""

from poold.config.loading import expand_home
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Command
from poold.engines.flags import value_of
from poold.engines.vllm.flags import is_given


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
    return Command((*argv, *spec.args), forced, defaults)


def vllm_environment(*, on_gpus: bool) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that poold forces on every vLLM, and those that it sets by default."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
    if not on_gpus:
        # Otherwise every engine pins itself to the same cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # Stored responses are never freed, and no route of poold's could read them.
    return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "0"}, defaults
