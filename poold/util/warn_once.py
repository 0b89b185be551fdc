"""Logs a lasting problem once."""

import logging


class WarnOnce:
    """Logs a lasting problem once, and logs again when it has ended."""

    def __init__(self, logger: logging.Logger, recovered: str) -> None:
        self._logger = logger
        self._recovered = recovered
        self._current: str | None = None

    def warn(self, message: str) -> None:
        if message != self._current:
            self._logger.warning("%s", message)
        self._current = message

    def clear(self) -> None:
        if self._current is not None:
            self._logger.info("%s", self._recovered)
        self._current = None
