"""Run by vLLM's Python: starts each model folder with random weights, so that vLLM logs the size of its cache.

Each model is a fork of this process, which pays for the imports only once.
"""

import os
import sys
import traceback

import torch
from vllm import LLM
from vllm.model_executor.models import registry
from vllm.v1.worker.cpu_worker import CPUWorker

cache_bytes, context, *folders = sys.argv[1:]
# The cache is sized before any kernel runs, and a CPU lacks kernels for several kinds of layer.
CPUWorker.initialize_from_config = lambda *_, **__: os._exit(0)
# vLLM would inspect each architecture in a new Python, with all the imports again.
registry._run_in_subprocess = lambda inspect: inspect()
# With these instructions vLLM keeps states in 32 bits, unlike on a GPU or on other CPUs.
torch.cpu._is_avx512_bf16_supported = lambda: False

for folder in folders:
    if pid := os.fork():
        os.waitpid(pid, 0)
        continue
    os.dup2(os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    try:
        LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=int(context),
            max_num_seqs=4,
            max_num_batched_tokens=2048,
            kv_cache_memory_bytes=int(cache_bytes),
            gpu_memory_utilization=0.1,
        )
    except Exception:
        traceback.print_exc()
    os._exit(1)
