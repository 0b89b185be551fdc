"""Keys for engines on ports, which every local user can connect to."""

import re
import secrets

_PREFIX = "poold-engine-"
_DIGITS = 48
_ANY_KEY = re.compile(rb"(?<=%b)[0-9a-f]{%d}" % (_PREFIX.encode(), _DIGITS))


def new_engine_key() -> str:
    return _PREFIX + secrets.token_hex(_DIGITS // 2)


def without_engine_keys(output: bytes) -> bytes:
    """Some servers print their settings. The length stays, so offsets into a log still hold."""
    return _ANY_KEY.sub(b"*" * _DIGITS, output)
