"""Sizes, times and counts, and how they are shown."""

MIB = 1 << 20
GIB = 1 << 30
HOUR_S = 3600
DAY_S = 24 * HOUR_S


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def plural(count: int, noun: str, nouns: str = "") -> str:
    """`nouns` is for a noun that does not just take an s."""
    return f"1 {noun}" if count == 1 else f"{count:,} {nouns or f'{noun}s'}"
