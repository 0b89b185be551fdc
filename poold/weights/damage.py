"""Whether a file of weights is whole, as far as its header and its size tell. Every function here blocks."""

import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

LFS_POINTER = b"version https://git-lfs"
IS_LFS_POINTER = "is only a Git LFS pointer (`git lfs pull` fetches the file)"
# This is the limit of the safetensors library.
_LONGEST_HEADER = 100_000_000


class Damaged(Exception):
    """The message completes a sentence that begins with the file's name."""


def check_present(path: Path) -> None:
    if not path.exists():
        raise Damaged(f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "is missing")


def read_shapes(path: Path, *, placeholders: bool) -> dict[str, list[int]]:
    """The shapes of the tensors in a safetensors file. Of other formats only the frame is checked.

    With `placeholders`, a file that does not even begin as weights do stands for its size. A sparse file with no data
    always does, so that a plan can be tried without the weights.
    """
    check_present(path)
    if not path.is_file():
        raise Damaged("is not a file")
    status = path.stat()
    with path.open("rb") as file:
        if not (start := file.read(len(LFS_POINTER))):
            raise Damaged("is empty")
        if start == LFS_POINTER:
            raise Damaged(IS_LFS_POINTER)
        if start.startswith(b"PK\3\4") and path.suffix != ".safetensors" and not zipfile.is_zipfile(file):
            raise Damaged("is damaged or incomplete: its archive has no end")
        is_hollow = not (status.st_blocks or any(start))
        if path.suffix != ".safetensors" or is_hollow or (placeholders and start[8:9] != b"{"):
            return {}
        if (length := int.from_bytes(start[:8], "little")) > _LONGEST_HEADER or start[8:9] not in b"{ \n":
            raise Damaged(f"is damaged: it begins with {start[:16]!r}, and not with a safetensors header")
        if 8 + length > status.st_size:
            raise Damaged("is incomplete: it ends inside its header")
        file.seek(8)
        shapes, data_bytes = _read_header(file.read(length))
    if (expected := 8 + length + data_bytes) != status.st_size:
        state = "incomplete" if status.st_size < expected else "damaged"
        raise Damaged(f"is {state}: it has {status.st_size:,} bytes, and its header describes {expected:,}")
    return shapes


def _read_header(header: bytes) -> tuple[dict[str, list[int]], int]:
    try:
        tensors = json.loads(header.decode())
    except (ValueError, RecursionError):
        tensors = None
    if not isinstance(tensors, dict):
        raise Damaged("is damaged: its header is not a JSON object")
    notes = tensors.pop("__metadata__", None) or {}
    if not isinstance(notes, dict) or not all(isinstance(each, str) for each in notes.values()):
        raise Damaged("is damaged: the metadata in its header is not all text")
    end = 0
    for (first, last), name in sorted((_span(name, each), name) for name, each in tensors.items()):
        if first != end:
            raise Damaged(f"is damaged: the tensor {name[:200]!r} does not begin where the one before it ends")
        end = last
    return {name: each["shape"] for name, each in tensors.items()}, end


def _span(name: str, tensor: Any) -> tuple[int, int]:
    if isinstance(tensor, dict):
        shape, offsets = tensor.get("shape"), tensor.get("data_offsets")
        # Each type has its bits in its name, as BF16 and F8_E4M3 do.
        kind = re.fullmatch(r"BOOL|[A-Z]+([0-9]{1,3})(?:_\w+)?", str(tensor.get("dtype")))
        if kind and _are_sizes(shape) and _are_sizes(offsets) and len(tensor["data_offsets"]) == 2:
            first, last = tensor["data_offsets"]
            if math.prod(tensor["shape"]) * int(kind[1] or 8) == (last - first) * 8:
                return first, last
    raise Damaged(f"is damaged: the tensor {name[:200]!r} has an impossible type, shape or size")


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and len(values) <= 64 and all(type(n) is int and 0 <= n < 1 << 64 for n in values)
