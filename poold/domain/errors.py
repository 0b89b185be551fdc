"""The errors that poold shows to clients and operators."""

import logging
import os
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self

from poold.domain.checks import did_you_mean, shown
from poold.util.errors import ExpectedError, is_shortage

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""The status in the audit log for a call whose client left before the reply."""


class Code(StrEnum):
    INVALID_REQUEST = "invalid_request"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    ALIAS_EXISTS = "alias_exists"
    GPU_CONFLICT = "gpu_conflict"
    RESOURCE_INSUFFICIENT = "resource_insufficient"
    WORKER_EXISTS = "worker_exists"
    REQUEST_TOO_LARGE = "request_too_large"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    INSUFFICIENT_QUOTA = "insufficient_quota"
    WORKER_BUSY = "worker_busy"
    INTERNAL_ERROR = "internal_error"
    ENGINE_FAILED = "engine_failed"
    MODEL_NOT_READY = "model_not_ready"
    MANAGER_UNAVAILABLE = "manager_unavailable"
    WORKER_UNAVAILABLE = "worker_unavailable"
    PROVIDER_UNAVAILABLE = "provider_unavailable"
    REQUEST_TIMEOUT = "request_timeout"


_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.INVALID_API_KEY: 401,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_FOUND: 404,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.ALIAS_EXISTS: 409,
    Code.GPU_CONFLICT: 409,
    Code.RESOURCE_INSUFFICIENT: 409,
    Code.WORKER_EXISTS: 409,
    Code.REQUEST_TOO_LARGE: 413,
    Code.RATE_LIMIT_EXCEEDED: 429,
    Code.INSUFFICIENT_QUOTA: 429,
    Code.WORKER_BUSY: 429,
    Code.INTERNAL_ERROR: 500,
    Code.ENGINE_FAILED: 502,
    Code.MODEL_NOT_READY: 503,
    Code.MANAGER_UNAVAILABLE: 503,
    Code.WORKER_UNAVAILABLE: 503,
    Code.PROVIDER_UNAVAILABLE: 503,
    Code.REQUEST_TIMEOUT: 504,
}

_TYPE = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class PoolError(ExpectedError):
    """A refusal or failure whose message names the cause and, where there is one, the fix."""

    crash: str | None = None
    """Set by a worker if the engine crashed under the request. All requests of one crash get the same text."""
    final = False
    """Sending the same request again cannot help."""
    errno: int | None = None
    """Set if the cause is an error of this process's own, as for `is_shortage`."""

    def __init__(
        self, code: Code, message: str, *, param: str | None = None, retry_after_s: float = 1, in_doubt: bool = False
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
        self.in_doubt = in_doubt
        """The call may have taken effect, so it must not be repeated unless it is idempotent."""

    @property
    def status(self) -> int:
        return _STATUS[self.code]

    @property
    def type(self) -> str:
        if self.code is Code.INSUFFICIENT_QUOTA:
            # OpenAI's clients know it by its type.
            return self.code.value
        return _TYPE.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")

    def as_json(self) -> dict[str, Any]:
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
        extras = {"in_doubt": self.in_doubt, "crash": self.crash}
        return {"error": error} | {name: value for name, value in extras.items() if value}

    @classmethod
    def from_json(cls, reply: Any, fallback: Code) -> Self:
        """Rebuild a peer's error. A newer peer may use a code that this version lacks."""
        error = reply.get("error") if isinstance(reply, dict) else None
        if not isinstance(error, dict):
            return cls(fallback, f"The peer's reply is not poold's: {str(reply)[:200]!r}.")
        code = next((known for known in Code if known == error.get("code")), fallback)
        rebuilt = cls(code, str(error.get("message")), param=error.get("param"), in_doubt=reply.get("in_doubt") is True)
        rebuilt.crash = crash_in(reply)
        return rebuilt


def crash_in(reply: dict[str, Any]) -> str | None:
    return crash if isinstance(crash := reply.get("crash"), str) else None


def shortage(cause: BaseException, code: Code = Code.WORKER_BUSY) -> PoolError:
    """The error for a `cause` of which `is_shortage` holds."""
    number = getattr(cause, "errno", 0)
    error = PoolError(code, f"poold itself is short of resources: {os.strerror(number)}. Try again.")
    error.errno = number
    return error


def invalid(message: str, param: str | None = None) -> PoolError:
    return PoolError(Code.INVALID_REQUEST, message, param=param)


def session_ended() -> PoolError:
    return PoolError(Code.INVALID_API_KEY, "This session has ended. Sign in again.")


def no_such(kind: str, name: str, known: Iterable[str]) -> PoolError:
    return PoolError(Code.NOT_FOUND, f"There is no {kind} {shown(name)}.{did_you_mean(name, known)}")


def as_pool_error(error: Exception, request_id: str | None = None) -> PoolError:
    """The result has no traceback, since the frames of one would keep the request's body in memory."""
    if isinstance(error, PoolError):
        error.__context__ = None
        return error.with_traceback(None)
    if is_shortage(error):
        return shortage(error)
    about = {"fields": {"request_id": request_id}}
    log.error("A request failed in a way that poold did not expect.", exc_info=error, extra=about)
    return PoolError(Code.INTERNAL_ERROR, f"poold failed with {type(error).__name__}. Its log has the details.")


class StartupError(Exception):
    """The daemon cannot run with its settings or its state. It prints this message and exits with code 2."""
