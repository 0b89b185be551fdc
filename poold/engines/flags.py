"""Reads an engine's command-line flags as the engine itself will."""

from collections.abc import Iterator, Sequence

from poold.domain.checks import FieldError, shown

LISTENING_ADVICE = "poold chooses where and how its engines listen"


def flags_in(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with the word after it, which may be its value. Engines read `--a_b=c` as `--a-b c`."""
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("-"):
            flag, equals, value = arg.partition("=")
            yield flag.replace("_", "-"), value if equals else following


def value_of(args: Sequence[str], *spellings: str) -> str | None:
    values = [value for flag, value in flags_in(args) if flag in spellings]
    return values[-1] if values else None


def first_reserved(args: Sequence[str], reserved: dict[str, str], *, abbreviated: bool = True) -> str | None:
    for flag, _ in flags_in(args):
        for known in reserved:
            # argparse accepts any unambiguous beginning of a long flag.
            if flag == known or (abbreviated and len(flag) > 2 and flag.startswith("--") and known.startswith(flag)):
                return known
    return None


def count_of(args: Sequence[str], *spellings: str) -> int:
    value = value_of(args, *spellings) or ""
    return int(value) if value.isdecimal() and len(value) < 6 else 0


def check_args(args: Sequence[str], reserved: dict[str, str], *, abbreviated: bool) -> None:
    """Refuse the flags that poold sets itself. `reserved` says for each what to do instead."""
    if args and not args[0].startswith("-"):
        raise FieldError("args", f"must begin with a flag, not {shown(args[0])}")
    if flag := first_reserved(args, reserved, abbreviated=abbreviated):
        raise FieldError("args", f"must not hold {flag}: {reserved[flag]}")
