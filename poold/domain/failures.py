"""How an engine fails, and when to try again."""

from enum import StrEnum

from poold.domain.errors import Code, PoolError

Remedy = tuple[str, str]
"""A flag and its value, which correct a start that failed."""
WITHOUT = ""
"""As the value of a remedy, this leaves out a flag that poold had chosen."""


class Retry(StrEnum):
    SOON = "soon"
    WHEN_FILES_APPEAR = "when_files_appear"
    WITH_LESS_CONTEXT = "with_less_context"
    """If the context was poold's estimate, and not the user's choice."""
    NEVER = "never"
    """Not until an operator or a request asks, since the start would fail in the same way."""


class NoStandby(Exception):
    """The engine must be launched plainly. The message is a clause that says why."""


class EngineFailure(PoolError):
    """An engine did not start, or stopped working. The message is one sentence with the real cause."""

    corrected = False
    """The next start will be made differently, so it is likely to succeed."""

    def __init__(
        self,
        message: str,
        retry: Retry = Retry.SOON,
        code: Code = Code.ENGINE_FAILED,
        excerpt: str | None = None,
        remedy: Remedy | None = None,
    ) -> None:
        super().__init__(code, message)
        self.retry = retry
        self.excerpt = excerpt
        self.remedy = remedy


class ServiceFailed(PoolError):
    """A remote service has failed a call, and not by refusing what was asked."""

    def __init__(self, code: Code, message: str, *, is_down: bool, in_doubt: bool = False) -> None:
        super().__init__(code, message, in_doubt=in_doubt)
        self.is_down = is_down
        """Any other call would have failed too."""
