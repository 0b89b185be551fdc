"""Corrections for a start of vLLM that failed because poold's estimate was wrong."""

from poold.domain.models.spec import AUTO, ModelSpec
from poold.engines.errors import EngineFailure, Remedy, Retry
from poold.engines.vllm.flags import is_given
from poold.engines.vllm.parsers import REASONING_FLAG, TOOL_FLAG

AS_LONG_AS_FITS = -1
"""As a `max_model_len`, this lets vLLM choose the context."""
FIT_CONTEXT: Remedy = "--max-model-len", str(AS_LONG_AS_FITS)


def remedy_for(spec: ModelSpec, failure: EngineFailure) -> Remedy | None:
    remedy = FIT_CONTEXT if failure.retry is Retry.WITH_LESS_CONTEXT else failure.remedy
    return remedy if remedy and not is_set_by_user(spec, remedy[0]) else None


def is_set_by_user(spec: ModelSpec, flag: str) -> bool:
    """poold never overrides a value that the model's owner chose."""
    if flag == "--gpu-memory-utilization":
        return bool(spec.gpu_memory_utilization or spec.memory_gib)
    if flag == "--max-model-len":
        return bool(spec.max_model_len)
    setting = {TOOL_FLAG: spec.tool_parser, REASONING_FLAG: spec.reasoning_parser}.get(flag, AUTO)
    return setting != AUTO or is_given(spec.args, flag)
