"""Failures, in the shape that vLLM reports them."""

from typing import Any

Json = dict[str, Any]


class GpuError(Exception):
    """The GPUs cannot give what the engine needs."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")

    def body(self) -> Json:
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}}


class CoreDied(ApiError):
    def __init__(self) -> None:
        super().__init__(500, "EngineCore encountered an issue. See stack trace (above) for the root cause.")
