"""Reads the header of a GGUF file. Every length in it is checked before use."""

import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

# By their type numbers in the format.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
_MOST_KEYS = 1 << 16
_MOST_ITEMS = 1 << 24
# Longer lists are vocabularies. The longest text that matters is the chat template.
_LONGEST_TEXT = 1 << 17
_LONGEST_KEPT = 1024
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


class BadGguf(Exception):
    """The message completes a sentence that begins with the file's name."""


class CutShort(BadGguf):
    """The file ends inside its header."""


def read_model(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """The metadata without the architecture's prefix, such as `block_count`, and all the files of the model."""
    if not path.is_file():
        raise BadGguf("is not a file; set model_path to a .gguf file")
    with path.open("rb") as file:
        metadata = read_metadata(file)
    files = _parts(path, metadata)
    return model_header(metadata), files


def model_header(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or metadata.get("general.type") in ("adapter", "mmproj"):
        raise BadGguf("is a GGUF file, but holds no model")
    prefix = f"{architecture}."
    kept = prefix, "tokenizer.chat_template"
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(kept)}


def read_metadata(file: BinaryIO) -> dict[str, Any]:
    if (magic := file.read(4)) != b"GGUF":
        raise BadGguf(f"is not a GGUF file: {f'it begins with {magic!r}' if magic else 'it is empty'}")
    reader = _Reader(file)
    if (version := reader.scalar("I")) not in _VERSIONS:
        raise BadGguf(f"has GGUF version {version}, and only little-endian files of version 2 or 3 can be read")
    reader.scalar("Q")  # The number of tensors.
    pairs = ((reader.string(), reader.value()) for _ in range(reader.count(_MOST_KEYS)))
    return {key: value for key, value in pairs if key is not None and value is not None}


def _parts(first: Path, metadata: dict[str, Any]) -> list[Path]:
    count = metadata.get("split.count")
    if type(count) is not int or count <= 1:
        return [first]
    named = PART.fullmatch(first.name)
    if not named or int(named[3]) != count:
        raise BadGguf(f"is one of {count} parts, so its name must end in -00001-of-{count:05}.gguf")
    parts = [first.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if first != parts[0]:
        raise BadGguf(f"is not the first part of its model; set model_path to {parts[0]}")
    if missing := next((part for part in parts if not part.is_file()), None):
        raise BadGguf(f"is one of {count} parts, and {missing.name} is not beside it")
    return parts


class _Reader:
    """Values that are too long to keep are skipped, and read as None."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        start = file.tell()
        self._left = file.seek(0, os.SEEK_END) - start
        file.seek(start)

    def scalar(self, code: str) -> Any:
        return self._scalars(code, 1)[0]

    def count(self, most: int) -> int:
        if (count := int(self.scalar("Q"))) > most:
            raise BadGguf(f"is damaged: its header holds a list of {count:,} items")
        return count

    def string(self) -> str | None:
        if (length := self.scalar("Q")) > _LONGEST_TEXT:
            self._skip(length)
            return None
        return self._take(length).decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _ARRAY:
            return self._array(self.scalar("I"), self.count(_MOST_ITEMS))
        return self.string() if kind == _STRING else self.scalar(_code_of(kind))

    def _array(self, kind: int, count: int) -> list[Any] | None:
        if kind == _STRING:
            for _ in range(count):
                self._skip(self.scalar("Q"))
        elif count > _LONGEST_KEPT:
            self._skip(count * struct.calcsize(f"<{_code_of(kind)}"))
        else:
            return list(self._scalars(_code_of(kind), count))
        return None

    def _scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, length: int) -> bytes:
        self._claim(length)
        return self._file.read(length)

    def _skip(self, length: int) -> None:
        self._claim(length)
        self._file.seek(length, os.SEEK_CUR)

    def _claim(self, length: int) -> None:
        self._left -= length
        if self._left < 0:
            raise CutShort("is damaged or incomplete: it ends inside its GGUF header")


def _code_of(kind: int) -> str:
    if kind not in _SCALARS:
        raise BadGguf(f"is damaged: its header holds a value of type {kind}")
    return _SCALARS[kind]
