"""Reads vLLM's log: how much memory a start took, and the line that says why it exited, which is seldom the last."""

import re

from poold.domain.errors import Code
from poold.engines.base import MemoryUse
from poold.engines.errors import WITHOUT, EngineFailure, Retry
from poold.engines.vllm.install import NO_COMPILER_FIX, NO_HEADERS_FIX
from poold.engines.vllm.parsers import REASONING_FLAG, TOOL_FLAG
from poold.util.units import GIB

_PREFIX = re.compile(r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\) ?|(ERROR|CRITICAL) \d\d-\d\d [\d:]+ \[[^\]]*\] ?")
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception): |^ERROR\b|: error: ")
# These errors follow the real cause, and only refer to it.
_FOLLOW_UP_ERRORS = re.compile(r"See (root cause|stack trace)|Engine core initialization failed|EngineDeadError")

_MEMORY = "The engine has too little memory"
_CAUSES = (
    (r"No module named '?vllm", "vLLM is not installed for that Python", Retry.NEVER, Code.ENGINE_FAILED),
    (
        r"GatedRepoError|gated repo",
        "The model is gated; set HF_TOKEN in its env",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"RepositoryNotFoundError|is not a valid model identifier|Invalid repository ID|403 Forbidden",
        "The model was not found; check its id",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"PermissionError: .*\.lock'",
        "Another user's vLLM has left its lock; remove that file, or set TMPDIR in the model's env",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"Failed to find C compiler|No working C\+\+ compiler|InvalidCxxCompiler",
        f"vLLM needs a compiler. {NO_COMPILER_FIX}",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"Python\.h: No such file|'Python\.h' file not found",
        f"Python.h is missing. {NO_HEADERS_FIX}",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"driver on your system is too old|driver version is insufficient|with an unsupported toolchain",
        "The NVIDIA driver is too old for this vLLM. Upgrade it, or install a vLLM for an older CUDA",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (
        r"(?i)(error|exception): .*(tool|reasoning)[ _-]?(call[ _-])?parser|Error: .*cohere_melody` package",
        "A parser does not suit the model or this vLLM",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
    (r": error: ", "The engine refused its args", Retry.NEVER, Code.ENGINE_FAILED),
    (r"max_model_len \(\d+\) is greater", "Lower max_model_len", Retry.WITH_LESS_CONTEXT, Code.ENGINE_FAILED),
    (
        r"larger than the available KV cache",
        f"{_MEMORY}; give it more, or lower max_model_len",
        Retry.WITH_LESS_CONTEXT,
        Code.RESOURCE_INSUFFICIENT,
    ),
    (
        r"No available memory for the cache|less than requested memory for kv|Cannot auto-fit",
        f"{_MEMORY}; give it more with memory_gib",
        Retry.NEVER,
        Code.RESOURCE_INSUFFICIENT,
    ),
    (
        r"exceeds available Mamba cache",
        f"{_MEMORY}; give it more, or lower --max-num-seqs",
        Retry.NEVER,
        Code.RESOURCE_INSUFFICIENT,
    ),
    (r"is less than desired|out of memory", _MEMORY, Retry.SOON, Code.RESOURCE_INSUFFICIENT),
    (
        r"are not supported for now|Value error, ",
        "vLLM cannot run it as set",
        Retry.NEVER,
        Code.ENGINE_FAILED,
    ),
)
_PARSER = re.compile(r"(tool|reasoning)[ _-]?(call[ _-])?parser", re.IGNORECASE)
_STATES_THAT_FIT = re.compile(r"available Mamba cache blocks \(([1-9]\d*)\)")
_FREE_AT_START = re.compile(r"\((\d+\.\d+)/([1-9]\d*\.\d+) GiB\) on startup .*\([\d.]+, (\d+\.\d+) GiB\)")
# CUDA and NCCL may take this much before vLLM measures. A larger shortfall comes from another program, and may pass.
_OWN_SHORTFALL_GIB = 3
# The GPUs of one engine differ a little, and the log names only one.
_MARGIN_GIB = 0.25

_NUMBER = r"(-?\d{1,9}(?:\.\d+)?)"
_WEIGHTS = re.compile(rf"Model loading took {_NUMBER} ?Gi?B")
_LEFT_FOR_CACHE = re.compile(rf"(?:Available KV cache memory: |Auto set \(){_NUMBER}")
_TOKENS = re.compile(r"KV cache size: (\d[\d,]{0,20}) tokens")
_CONTEXT = re.compile(r"Maximum concurrency for (\d[\d,]{0,20}) tokens")
_TOO_SMALL = re.compile(rf"max seq len \((\d+)\), \({_NUMBER} GiB KV cache is needed.*?\({_NUMBER} GiB\)", re.DOTALL)
_NO_ROOM = "No available memory for the cache"


def diagnose(log: str) -> EngineFailure | None:
    lines = [line for raw in log.splitlines() if (line := _PREFIX.sub("", raw).strip())]
    # Source lines in tracebacks, and harmless warnings, contain the same words as real errors.
    messages = [line for line in lines if not re.match(r"(INFO|WARNING|DEBUG)\b|raise |f?[\"']|File ", line)]
    for pattern, meaning, retry, code in _CAUSES:
        if cause := next((line for line in messages if re.search(pattern, line)), None):
            return EngineFailure(f"{meaning}: {cause[:400]}", retry, code, _excerpt(lines, cause), _remedy(cause))
    causes = [line for line in messages if _EXCEPTION.search(line) and not _FOLLOW_UP_ERRORS.search(line)]
    if not causes:
        return None
    return EngineFailure(f"The engine failed: {causes[-1][:400]}", excerpt=_excerpt(lines, causes[-1]))


def _remedy(cause: str) -> tuple[str, str] | None:
    if "cohere_melody" in cause:
        return TOOL_FLAG, WITHOUT
    if found := _PARSER.search(cause):
        return TOOL_FLAG if found[1].lower() == "tool" else REASONING_FLAG, WITHOUT
    if found := _STATES_THAT_FIT.search(cause):
        return "--max-num-seqs", found[1]
    if found := _FREE_AT_START.search(cause):
        free, total, wanted = map(float, found.groups())
        if free > 1 and wanted - free <= _OWN_SHORTFALL_GIB:
            return "--gpu-memory-utilization", f"{(free - _MARGIN_GIB) / total:.4f}"
    return None


def _excerpt(lines: list[str], cause: str) -> str:
    at = lines.index(cause)
    return "\n".join(line[:500] for line in lines[max(at - 5, 0) : at + 3])


def memory_use(log: str) -> MemoryUse:
    """With several GPUs, the figures are those of the fullest."""
    weights = max(map(_bytes, _WEIGHTS.findall(log)), default=None)
    left = min(map(_bytes, _LEFT_FOR_CACHE.findall(log)), default=None)
    if too_small := _TOO_SMALL.search(log):
        context = int(too_small[1])
        left = _bytes(too_small[3]) if left is None else left
        return MemoryUse(weights, left, context, context, _bytes(too_small[2]), ran_short=True)
    if _NO_ROOM in log:
        # Without a figure, the shortfall is unknown, and a guess still makes the next share larger.
        return MemoryUse(weights, -GIB if left is None else left, ran_short=True)
    return MemoryUse(weights, left, _last(_TOKENS, log), _last(_CONTEXT, log), left)


def _bytes(gib: str) -> int:
    return int(float(gib) * GIB)


def _last(pattern: re.Pattern[str], log: str) -> int | None:
    found = pattern.findall(log)
    return int(found[-1].replace(",", "")) if found else None
