"""The failures that every store reports in the same words."""

from poold.domain.errors import Code, PoolError, StartupError
from poold.store.base import FORMAT_VERSION


def unavailable(message: str) -> PoolError:
    return PoolError(Code.MANAGER_UNAVAILABLE, message)


def not_leading() -> PoolError:
    return unavailable("This manager does not lead at the moment. Try again.")


def newer_format(where: str, version: int) -> StartupError:
    return StartupError(
        f"{where} has format {version}, and this poold reads format {FORMAT_VERSION}. "
        "It was left untouched. Upgrade poold."
    )
