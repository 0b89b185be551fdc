"""poold's own log, as text or JSON. Nothing that a user wrote can begin a line, and writing blocks no caller."""

import json
import logging
import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from poold.config.telemetry import LogConfig, LogFormat, LoggedRequests

_requests = logging.getLogger("poold.requests")

_MAX_WAITING_LINES = 10_000
_MAX_TEXT = 8000
_FLUSH_TIMEOUT_S = 2


def with_fields(**fields: object) -> dict[str, object]:
    """For a log call's `extra`. They become members of a JSON line, and a text line shows the request id."""
    return {"fields": {name: value for name, value in fields.items() if value is not None}}


def log_request(config: LogConfig, entry: Mapping[str, Any]) -> None:
    """Takes a call's audit entry."""
    failed = entry["status"] >= 500
    if config.requests is LoggedRequests.ALL or (failed and config.requests is LoggedRequests.FAILED):
        words = (entry.get("method", "POST"), *map(entry.get, ("path", "model", "status", "error")))
        summary = " ".join(str(word) for word in words if word)
        level = logging.WARNING if failed else logging.INFO
        _requests.log(level, "%s in %.3f s", summary, entry["duration_s"], extra=with_fields(**entry))


@contextmanager
def logging_to(stream: TextIO) -> Iterator[None]:
    """Until `set_style` is called, the log has the default style."""
    handler, root = _ThreadHandler(stream), logging.getLogger()
    root.addHandler(handler)
    logging.captureWarnings(True)
    set_style(LogConfig())
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.close()


def set_style(config: LogConfig) -> None:
    root = logging.getLogger()
    for handler in root.handlers:
        if isinstance(handler, _ThreadHandler):
            handler.setFormatter(_Json() if config.format is LogFormat.JSON else _Text())
            root.setLevel(config.level.upper())


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "fields", {}).get("request_id")
        about = f"[{request_id}] " if request_id else ""
        line = f"{self.formatTime(record, '%F %T')} {record.levelname} {about}{_cut(record.getMessage())}"
        # A traceback can quote a user's text, so its lines are indented and cannot pass for log lines.
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else ()
        return "\n    | ".join(map(_printable, (line, *map(_cut, trace))))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _cut(record.getMessage()),
        }
        line |= {name: value for name, value in getattr(record, "fields", {}).items() if name not in line}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... ({len(text)} characters)"


def _printable(text: str) -> str:
    """Line breaks, terminal escapes and marks that reorder text are shown as their escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


class _ThreadHandler(logging.Handler):
    """A thread writes the lines. While the stream blocks, as a full pipe does, new lines are counted and dropped."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        # This bypasses Python's buffer, whose lock a blocked thread would still hold when the interpreter exits.
        self._file = open(stream.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._lost = 0
        self._writer = threading.Thread(target=self._write_until_closed, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MAX_WAITING_LINES:
            self._lost += 1
            return
        self._report_lost_lines()
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._report_lost_lines()
        self._lines.put(None)
        self._writer.join(_FLUSH_TIMEOUT_S)
        super().close()

    def _report_lost_lines(self) -> None:
        if self._lost:
            message = f"{self._lost} log lines were lost, since nothing read the log."
            self._lines.put(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)))
            self._lost = 0

    def _write_until_closed(self) -> None:
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode()
            with suppress(OSError):
                while data and (written := self._file.write(data)):
                    data = data[written:]
