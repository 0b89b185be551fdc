"""Typed decoding of what engines send."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from poold.protocols import sse

ShapeT = TypeVar("ShapeT", bound=msgspec.Struct)
_NUMBERS = int | float | str


def decoder_for(shape: type[ShapeT]) -> Callable[[bytes], ShapeT]:
    """It never fails. A member that does not fit its type gets its default, and the others are still read."""
    strictly, types = msgspec.json.Decoder(shape).decode, {at.name: at.type for at in msgspec.structs.fields(shape)}

    def decode(data: bytes) -> ShapeT:
        try:
            return strictly(data)
        except (ValueError, RecursionError):
            members, fitting = object_in(data), {}
        for name in types.keys() & members.keys():
            with suppress(msgspec.ValidationError, UnicodeError):
                fitting[name] = msgspec.convert(members[name], types[name], strict=False)
        return shape(**fitting)

    return decode


def event_decoder_for(shape: type[ShapeT]) -> Callable[[bytes], ShapeT]:
    """The same for the data of an event. Nearly every one is a line with its name and a line of well-formed data."""
    strictly, leniently = msgspec.json.Decoder(shape).decode, decoder_for(shape)

    def decode(event: bytes) -> ShapeT:
        try:
            return strictly(event.partition(b"\ndata:")[2])
        except (ValueError, RecursionError):
            return leniently(sse.data_of(event))

    return decode


def object_in(data: bytes) -> dict[str, Any]:
    """Empty if the data is no JSON object. Engines also send NaN and halves of characters, which this takes."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data.decode(errors="replace")), dict):
            return value
    return {}


def count_in(value: object) -> int | None:
    """Engines also take 16.0 and "16" for a number."""
    if isinstance(value, _NUMBERS):
        with suppress(ValueError, OverflowError):
            return number if (number := int(float(value))) > 0 else None
    return None
