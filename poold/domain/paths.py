"""The further paths of a server that `/upstream` may reach."""

import re
import unicodedata
from collections.abc import Iterable

# Servers differ in how they read these: as separators, as the end of the path, or as something to decode again.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\%;?#\ufffd]|//|/[. ]+(/|$)")


def is_plain_path(path: str) -> bool:
    """Whether every server takes this decoded path for the same one."""
    return path.startswith("/") and not _AMBIGUOUS.search(unicodedata.normalize("NFKC", path))


def is_listed(path: str, listed: Iterable[str]) -> bool:
    """An entry that ends in a slash is a prefix."""
    return is_plain_path(path) and any(
        path == each or (each.endswith("/") and path.startswith(each)) for each in listed
    )
