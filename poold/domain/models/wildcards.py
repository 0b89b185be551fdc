"""Aliases such as `openai/*`, which stand for every name that has their beginning and their end."""

from collections.abc import Iterable, Sequence
from typing import Any

from poold.domain import checks
from poold.domain.checks import is_name

ANY = "*"


def is_wildcard(alias: str) -> bool:
    return alias.count(ANY) == 1 and is_name(alias.replace(ANY, "any"))


def check_aliases(spec: object, attribute: Any, aliases: Sequence[str]) -> None:
    checks.names(spec, attribute, tuple(each for each in aliases if not is_wildcard(each)))


def part_matched(wildcard: str, name: str) -> str:
    """The part of the name that the star stands for. It is empty if the name does not match."""
    before, _, after = wildcard.partition(ANY)
    matches = name.startswith(before) and name.endswith(after) and is_name(name)
    return name[len(before) : len(name) - len(after)] if matches else ""


def closest(wildcards: Iterable[str], name: str) -> str | None:
    """The longest that matches the name."""
    matching = (each for each in wildcards if ANY in each and part_matched(each, name))
    return max(matching, key=lambda each: (len(each), each), default=None)


def name_for_server(served_name: str, alias: str, aliases: Sequence[str], asked: str) -> str:
    """A star stands for the alias that was asked for, or for what a wildcard's own star matched."""
    if ANY not in served_name:
        return served_name
    if asked in aliases and ANY not in asked:
        return served_name.replace(ANY, asked)
    wildcard = closest(aliases, asked)
    return served_name.replace(ANY, part_matched(wildcard, asked) if wildcard else alias)
