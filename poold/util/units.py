"""Sizes, and how they are shown."""

MIB = 1 << 20
GIB = 1 << 30


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
