"""Kinds of error that are not bugs."""

import errno

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ExpectedError(Exception):
    """A refusal or an outage, and not a bug. It is never logged with a traceback."""


def is_shortage(error: BaseException) -> bool:
    """Whether this process lacked descriptors or memory. That says nothing about whatever it tried to reach."""
    return getattr(error, "errno", None) in _SHORTAGES


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
