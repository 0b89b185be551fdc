"""Reads the header of a GGUF file. Every length in it is checked before use."""

import math
import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

from poold.weights.damage import IS_LFS_POINTER, LFS_POINTER

# By their type numbers in the format.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
_MOST_KEYS = 1 << 16
_MOST_ITEMS = 1 << 24
# Longer lists are vocabularies. The longest text that matters is the chat template.
_LONGEST_TEXT = 1 << 17
_LONGEST_KEPT = 1024
# For the usual tensor types by their numbers, the values in a block and its bytes.
_BLOCKS = {0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 30: (1, 2)}
_BLOCKS |= {10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 20: (32, 18), 23: (256, 136)}
_DRAFT_ARCHITECTURE = re.compile(r"^(eagle3|dflash|dspark)|[-_](assistant|mtp|draft)$")
_IS_DRAFT = "is a draft head, which cannot answer alone. Name the model itself, and give the head in args"
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


class BadGguf(Exception):
    """The message completes a sentence that begins with the file's name."""


class Incomplete(BadGguf):
    """More of the model may still arrive."""


class CutShort(Incomplete):
    """The file ends inside its header."""


def read_model(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """The metadata without the architecture's prefix, such as `block_count`, and all the files of the model."""
    if not path.is_file():
        raise BadGguf("is not a file; set model_path to a .gguf file")
    metadata, tensors = _read_whole(path, "")
    files, header = _parts(path, metadata), model_header(metadata)
    for part in files[1:]:
        tensors += _read_whole(part, f"has a part, {part.name}, that ")[1]
    # A head for multi-token prediction has its model's architecture, but only the layers after the last.
    if any(".nextn." in name for name in tensors) and not any(name.startswith("blk.0.") for name in tensors):
        raise BadGguf(_IS_DRAFT)
    return header, files


def _read_whole(path: Path, subject: str) -> tuple[dict[str, Any], list[str]]:
    """The metadata and the names of the tensors, all of which must lie inside the file."""
    try:
        with path.open("rb") as file:
            metadata, count = _read_start(file)
            reader = _Reader(file)
            tensors = [reader.tensor() for _ in range(count)]
            alignment = given if type(given := metadata.get("general.alignment")) is int and given > 0 else 32
            needed = file.tell() + -file.tell() % alignment + max((end for _, end in tensors), default=0)
        if tensors and (size := path.stat().st_size) < needed:
            raise Incomplete(f"is incomplete: it has {size:,} bytes, and its header describes {needed:,}")
    except BadGguf as error:
        raise type(error)(f"{subject}{error}") from None
    return metadata, [name for name, _ in tensors]


def model_header(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or metadata.get("general.type") in ("adapter", "mmproj"):
        raise BadGguf("is a GGUF file, but holds no model")
    if _DRAFT_ARCHITECTURE.search(architecture):
        raise BadGguf(_IS_DRAFT)
    prefix = f"{architecture}."
    kept = prefix, "tokenizer.chat_template", "general.architecture", "general.file_type", "general.size_label"
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(kept)}


def read_metadata(file: BinaryIO) -> dict[str, Any]:
    return _read_start(file)[0]


def _read_start(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The metadata, and the number of tensors."""
    if not (magic := file.read(4)):
        raise Incomplete("is not a GGUF file: it is empty")
    if magic != b"GGUF":
        if magic + file.read(len(LFS_POINTER) - 4) == LFS_POINTER:
            raise Incomplete(IS_LFS_POINTER)
        raise BadGguf(f"is not a GGUF file: it begins with {magic!r}")
    reader = _Reader(file)
    if (version := reader.scalar("I")) not in _VERSIONS:
        raise BadGguf(f"has GGUF version {version}, and only little-endian files of version 2 or 3 can be read")
    tensors = reader.count(_MOST_KEYS)
    pairs = ((reader.string(), reader.value()) for _ in range(reader.count(_MOST_KEYS)))
    return {key: value for key, value in pairs if key is not None and value is not None}, tensors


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
        raise Incomplete(f"is one of {count} parts, and {missing.name} is not beside it")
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

    def tensor(self) -> tuple[str, int]:
        """Its name, and where its data ends. A rare type counts as one bit for each value."""
        name = self.string() or ""
        if (dimensions := self.scalar("I")) > 8:
            raise BadGguf(f"is damaged: its header holds a tensor of {dimensions:,} dimensions")
        values = math.prod(self._scalars("Q", dimensions))
        in_block, block_bytes = _BLOCKS.get(self.scalar("I"), (8, 1))
        return name, self.scalar("Q") + values // in_block * block_bytes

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
