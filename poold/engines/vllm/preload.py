"""What a standby does for vLLM, before and after it forks. vLLM's Python runs this file, and lacks poold's modules."""

import ctypes
import multiprocessing
import os
import shlex
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

APPLIED_AFTER_FORK = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")

MODULES = (
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    # Most models are made of the same layers as this one.
    "vllm.model_executor.models.llama",
)
"""Each is imported if this vLLM has it. Any other is imported by the engine, which only takes longer."""
OLDER_MODULES = ("vllm.v1.worker.gpu_model_runner",)
MEMBERS = (
    ("vllm.utils.system_utils", "_maybe_force_spawn"),
    ("vllm.model_executor.models.registry", "_run_in_subprocess"),
    ("vllm.plugins", "load_general_plugins"),
    ("huggingface_hub.constants", "HF_HUB_OFFLINE"),
)
"""`after_fork` replaces or calls these, so a vLLM without them is not one that this file knows."""
VARIABLES = _START_METHOD, _BINDING = "VLLM_WORKER_MULTIPROC_METHOD", "VLLM_CPU_OMP_THREADS_BIND"
_CUDA_ERROR_NOT_INITIALIZED = 3


def load(module: str) -> None:
    for name in (*MODULES, *OLDER_MODULES):
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    for name, member in MEMBERS:
        getattr(import_module(name), member)
    import_module(module)
    # This library finds the room for a title only while the environment is the original one.
    import_module("setproctitle").getproctitle()
    if import_module("torch").cuda.is_initialized() or _driver_is_initialized():
        raise RuntimeError("an import has initialised CUDA, which a forked process cannot use")


def after_fork() -> None:
    modules: dict[str, Any] = sys.modules
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(threads):
        modules["torch"].set_num_threads(int(threads))
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    modules["huggingface_hub.constants"].HF_HUB_OFFLINE = offline.upper() in ("1", "ON", "YES", "TRUE")
    # vLLM inspects an architecture that is new to it in a further Python, with all the imports again.
    modules["vllm.model_executor.models.registry"]._run_in_subprocess = _run_in_fork
    # A worker that binds its threads to cores must be a new program.
    if _START_METHOD not in os.environ and os.environ.get(_BINDING, "nobind") == "nobind":
        _prefer_fork(modules["vllm.utils.system_utils"])
    import_module("setproctitle").setproctitle(shlex.join(["vllm", *sys.argv[1:]]))


def _prefer_fork(system_utils: Any) -> None:
    """vLLM's server and its CPU backend ask for `spawn`. vLLM's own check still turns to that where it must."""
    force_spawn_if_needed = system_utils._maybe_force_spawn

    def choose() -> None:
        os.environ[_START_METHOD] = "fork"
        force_spawn_if_needed()

    system_utils._maybe_force_spawn = choose


def _run_in_fork(call: Callable[[], object]) -> object:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def answer() -> None:
        import_module("vllm.plugins").load_general_plugins()
        theirs.send(call())

    with ours:
        with theirs:
            (child := context.Process(target=answer)).start()
        try:
            return ours.recv()
        finally:
            child.join()


def _driver_is_initialized() -> bool:
    """A library can call the driver without PyTorch's knowledge."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
