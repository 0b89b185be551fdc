"""Reads an engine's command-line flags as the engine itself will."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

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


def is_given(args: Sequence[str], *spellings: str) -> bool:
    return value_of(args, *spellings) is not None


def first_reserved(args: Sequence[str], reserved: Collection[str], *, abbreviated: bool = True) -> str | None:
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


def take_flags(args: Sequence[str], names: Mapping[str, str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of the flags in `names`, under the names given there, and the other words. A last flag wins."""
    taken: dict[str, list[str]] = {}
    rest: list[str] = []
    values = rest
    for arg in args:
        flag, equals, value = arg.partition("=")
        if name := arg.startswith("-") and names.get(flag.replace("_", "-")):
            values = taken[name] = [value] if equals else []
            continue
        values = rest if re.match(r"--?[A-Za-z]", arg) else values
        values.append(arg)
    return taken, rest


def paths_in(args: Sequence[str]) -> tuple[str, ...]:
    """What may name files of the host: a value, an item of a list such as `/a:0.5,/b:1`, or a string in JSON."""
    paths: list[str] = []
    for arg in args:
        if found := re.fullmatch(r"(?:[\w.-]+=)*(/.+)", arg):
            items = re.split(r",(?=/)", found[1])
            paths += [found[1], *items, *(re.sub(r":-?[\d.]+$", "", item) for item in items)]
        for quoted in re.findall(r'"/(?:[^"\\]|\\.)+"', arg):
            with suppress(ValueError):
                paths.append(json.loads(quoted))
    return tuple(dict.fromkeys(paths))


def number_or_text(text: str) -> object:
    """Other text is returned as it is, for the spec's validation to name."""
    if re.fullmatch(r"[0-9]{1,15}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[0-9]*\.[0-9]+", text) else text
