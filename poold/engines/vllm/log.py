"""Reads vLLM's log: how much memory a start took, and the line that says why it exited, which is seldom the last."""

import re

from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, EngineFailure, Retry
from poold.engines.base import LoggedCause, MemoryUse
from poold.engines.vllm.install import NO_COMPILER_FIX, NO_HEADERS_FIX
from poold.engines.vllm.names import Flag, Message
from poold.util.units import GIB

_PREFIX = re.compile(r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\) ?|(ERROR|CRITICAL) \d\d-\d\d [\d:]+ \[[^\]]*\] ?")
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception): |^ERROR\b|: error: ")
# These errors follow the real cause, and only refer to it.
_FOLLOW_UP_ERRORS = re.compile(
    f"{Message.SEE_ROOT_CAUSE}|{Message.SEE_STACK_TRACE}|{Message.CORE_DID_NOT_START}|EngineDeadError"
)

_PARSER = re.compile(r"(tool|reasoning)[ _-]?(call[ _-])?parser", re.IGNORECASE)
_MEMORY = "The engine has too little memory"
_CAUSES = (
    LoggedCause(r"No module named '?vllm", "vLLM is not installed for that Python"),
    LoggedCause(r"GatedRepoError|gated repo", "The model is gated; set HF_TOKEN in its env"),
    LoggedCause(
        f"RepositoryNotFoundError|is not a valid model identifier|{Message.BAD_REPOSITORY}|403 Forbidden",
        "The model was not found; check its id",
    ),
    LoggedCause(
        r"PermissionError: .*\.lock'",
        "Another user's vLLM has left its lock; remove that file, or set TMPDIR in the model's env",
    ),
    LoggedCause(
        r"Failed to find C compiler|No working C\+\+ compiler|InvalidCxxCompiler",
        f"vLLM needs a compiler. {NO_COMPILER_FIX}",
    ),
    LoggedCause(r"Python\.h: No such file|'Python\.h' file not found", f"Python.h is missing. {NO_HEADERS_FIX}"),
    LoggedCause(
        r"driver on your system is too old|driver version is insufficient|with an unsupported toolchain",
        "The NVIDIA driver is too old for this vLLM. Upgrade it, or install a vLLM for an older CUDA",
    ),
    LoggedCause(
        f"(?i)(error|exception): .*({_PARSER.pattern}|{Message.LACKS_COHERE_PACKAGE})",
        "A parser does not suit the model or this vLLM",
    ),
    LoggedCause(r": error: ", "The engine refused its args"),
    LoggedCause(Message.CONTEXT_TOO_LONG, "Lower max_model_len", Retry.WITH_LESS_CONTEXT),
    LoggedCause(
        Message.CONTEXT_EXCEEDS_CACHE,
        f"{_MEMORY}; give it more, or lower max_model_len",
        Retry.WITH_LESS_CONTEXT,
        Code.RESOURCE_INSUFFICIENT,
    ),
    LoggedCause(
        f"{Message.NO_CACHE}|{Message.NO_RAM_FOR_CACHE}|{Message.NO_CONTEXT_FITS}",
        f"{_MEMORY}; give it more with memory_gib",
        code=Code.RESOURCE_INSUFFICIENT,
    ),
    LoggedCause(Message.TOO_FEW_STATES, f"{_MEMORY}; give it more, or lower capacity", code=Code.RESOURCE_INSUFFICIENT),
    LoggedCause(r"is less than desired|out of memory", _MEMORY, Retry.SOON, Code.RESOURCE_INSUFFICIENT),
    LoggedCause(
        r"CUDA-capable device.* busy or unavailable",
        "Another process holds the GPU, whose compute mode admits only one. `poold doctor` says how to change that",
        Retry.SOON,
        Code.RESOURCE_INSUFFICIENT,
    ),
    LoggedCause(r"uncorrectable ECC error", "The GPU's memory is faulty", Retry.SOON, Code.RESOURCE_INSUFFICIENT),
    LoggedCause(f"{Message.UNKNOWN_ARCHITECTURE}|Value error, ", "vLLM cannot run it as set"),
)
# CUDA and NCCL may take this much before vLLM measures. A larger shortfall comes from another program, and may pass.
_OWN_SHORTFALL_GIB = 3
# The GPUs of one engine differ a little, and the log names only one.
_MARGIN_GIB = 0.25
# The best figure comes first. Where vLLM settles its cache after the warm-up, its estimate leaves out the CUDA graphs.
_CACHE_SIZES = Message.CACHE_SETTLED, Message.CACHE_AFTER_WARM_UP, Message.CACHE_ESTIMATE, Message.CACHE_ON_CPU


def diagnose(log: str) -> EngineFailure | None:
    lines = [line for raw in log.splitlines() if (line := _PREFIX.sub("", raw).strip())]
    # Lines of source code in tracebacks, and harmless warnings, contain the same words as real errors.
    messages = [line for line in lines if not re.match(r"(INFO|WARNING|DEBUG)\b|raise |f?[\"']|File ", line)]
    for pattern, meaning, retry, code in _CAUSES:
        if cause := next((line for line in messages if re.search(pattern, line)), None):
            return EngineFailure(f"{meaning}: {cause[:400]}", retry, code, _excerpt(lines, cause), _remedy(cause))
    causes = [line for line in messages if _EXCEPTION.search(line) and not _FOLLOW_UP_ERRORS.search(line)]
    if not causes:
        return None
    return EngineFailure(f"The engine failed: {causes[-1][:400]}", excerpt=_excerpt(lines, causes[-1]))


def _remedy(cause: str) -> tuple[str, str] | None:
    if re.search(Message.LACKS_COHERE_PACKAGE, cause):
        return Flag.TOOL_CALL_PARSER, WITHOUT
    if found := _PARSER.search(cause):
        return Flag.TOOL_CALL_PARSER if found[1].lower() == "tool" else Flag.REASONING_PARSER, WITHOUT
    if (found := re.search(Message.TOO_FEW_STATES, cause)) and _number(found[1]) > 0:
        return Flag.MAX_NUM_SEQS, found[1]
    if found := re.search(Message.TOO_LITTLE_FREE, cause):
        free, total, wanted = map(_number, found.groups())
        if 1 < free <= total and wanted - free <= _OWN_SHORTFALL_GIB:
            return Flag.GPU_MEMORY_UTILIZATION, f"{(free - _MARGIN_GIB) / total:.4f}"
    return None


def _excerpt(lines: list[str], cause: str) -> str:
    at = lines.index(cause)
    return "\n".join(line[:500] for line in lines[max(at - 5, 0) : at + 3])


def memory_use(log: str) -> MemoryUse:
    """With several GPUs, the figures are those of the fullest."""
    weights = max(map(_bytes, re.findall(Message.WEIGHTS, log)), default=None)
    left = next((min(map(_bytes, found)) for each in _CACHE_SIZES if (found := re.findall(each, log))), None)
    if too_small := re.search(Message.CACHE_TOO_SMALL, log):
        context = int(_number(too_small[1]))
        left = _bytes(too_small[3]) if left is None else left
        return MemoryUse(weights, left, context, context, _bytes(too_small[2]), ran_short=True)
    if re.search(f"{Message.NO_CACHE}|{Message.NO_CONTEXT_FITS}", log):
        # After the warm-up, vLLM gives a shortfall as 0. A guess still makes the next share larger.
        return MemoryUse(weights, left or -GIB, ran_short=True)
    return MemoryUse(weights, left, _last(Message.CACHE_TOKENS, log), _last(Message.CONTEXT, log), left)


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _bytes(gib: str) -> int:
    return int(_number(gib) * GIB)


def _last(message: Message, log: str) -> int | None:
    found = re.findall(message, log)
    return int(_number(found[-1])) if found else None
