"""Corrections for a start of vLLM that failed because poold's estimate was wrong."""

from poold.domain.failures import EngineFailure, Remedy, Retry
from poold.domain.models.spec import AUTO, Spec
from poold.engines.flags import is_given
from poold.engines.vllm.names import Flag

AS_LONG_AS_FITS = -1
"""As a `max_model_len`, this lets vLLM choose the context."""
FIT_CONTEXT: Remedy = Flag.MAX_MODEL_LEN, str(AS_LONG_AS_FITS)


def remedy_for(spec: Spec, failure: EngineFailure) -> Remedy | None:
    remedy = FIT_CONTEXT if failure.retry is Retry.WITH_LESS_CONTEXT else failure.remedy
    return remedy if remedy and not is_set_by_user(spec, remedy[0]) else None


def is_set_by_user(spec: Spec, flag: str) -> bool:
    """poold never overrides a value that the model's owner chose."""
    if flag == Flag.GPU_MEMORY_UTILIZATION:
        return bool(spec.gpu_memory_utilization or spec.memory_gib)
    if flag == Flag.MAX_MODEL_LEN:
        return bool(spec.max_model_len)
    parsers: dict[str, str] = {Flag.TOOL_CALL_PARSER: spec.tool_parser, Flag.REASONING_PARSER: spec.reasoning_parser}
    return parsers.get(flag, AUTO) != AUTO or is_given(spec.args, flag)
