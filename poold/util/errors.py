"""The base of errors that are part of normal operation."""


class ExpectedError(Exception):
    """A refusal or an outage, and not a bug. It is never logged with a traceback."""
