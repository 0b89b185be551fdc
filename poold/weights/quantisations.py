"""Chooses among the GGUF files of a Hub repository. This runs in the job's process."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath

from poold.weights.folder import FilesError
from poold.weights.gguf import PART

USUAL = "latest"
"""In place of a quantisation: the one that llama-server takes where none is named."""
_LABEL = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_[a-z0-9]+)*|(?:bf|fp|f)(?:16|32)|mxfp4(?:_moe)?)(?![a-z0-9])", re.I
)
_NO_MODEL = re.compile(r"mmproj|(^|[/_.-])imatrix\.gguf$", re.IGNORECASE)
_DRAFT_KINDS = "(?:mtp|eagle-?3|dflash|dspark|draft)"
_DRAFT = re.compile(rf"(^|/){_DRAFT_KINDS}[/_.-]", re.IGNORECASE)
# Later in a name, the word may also mean a whole model that includes its head.
_MAYBE_DRAFT = re.compile(rf"[_.-](?:{_DRAFT_KINDS}|assistant)([_.-][^/]*)?$", re.IGNORECASE)
_BEST_PROJECTORS = ("F16", "BF16", "F32")


def model_files(names: Collection[str], wanted: str) -> list[str]:
    """The files of the one model that `wanted` names, by its quantisation or by its file's name."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _NO_MODEL.search(name) and not _DRAFT.search(name):
            models.setdefault(_stem(name), []).append(name)
    if not models and any(name.lower().endswith(".gguf") and _DRAFT.search(name) for name in names):
        raise FilesError("bad_gguf", "has only draft heads, which cannot answer alone. Name the model itself")
    if any(not _MAYBE_DRAFT.search(stem) for stem in models):
        named = _named(models, wanted)
        models = {stem: files for stem, files in models.items() if stem in named or not _MAYBE_DRAFT.search(stem)}
    if not models:
        raise FilesError("bad_gguf", "has no GGUF model. For other formats, leave out the colon, and use vLLM")
    matches = _matching(models, wanted) if wanted else list(models)
    if len(matches) != 1:
        problem = "names no file of its repository" if not matches else "could mean several files"
        choices = ", ".join(_choices(matches or list(models), list(models)))
        raise FilesError("bad_gguf", f"{problem}. After a colon, give one of: {choices}")
    # A repository may hold a model both whole and in parts.
    files = [name for name in models[matches[0]] if not PART.fullmatch(name)][:1] or models[matches[0]]
    if (part := PART.fullmatch(files[0])) and len(files) != int(part[3]):
        raise FilesError("bad_gguf", f"has only {len(files)} of its {int(part[3])} parts")
    return files


def projector_file(names: Collection[str]) -> str | None:
    """The part of a model that reads images. It loses too much by quantisation, so half precision comes first."""
    found = sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower())
    best = (name for label in _BEST_PROJECTORS for name in found if _label(_stem(name)) == label)
    return next(best, found[0] if found else None)


def _named(stems: Collection[str], wanted: str) -> list[str]:
    return [stem for stem in stems if PurePosixPath(stem).name.lower() == _stem(wanted).lower()]


def _matching(stems: Collection[str], wanted: str) -> list[str]:
    if (label := wanted.upper()) == USUAL.upper():
        return [*_matching(stems, "Q4_K_M"), *_matching(stems, "Q8_0"), *stems][:1]
    return (
        _named(stems, wanted)
        or [stem for stem in stems if _label(stem) == label]
        or [stem for stem in stems if _label(stem) == f"UD-{label}"]
    )


def _choices(stems: list[str], among: list[str]) -> list[str]:
    counts = Counter(map(_label, among))
    return sorted(
        label if (label := _label(stem)) and counts[label] == 1 else PurePosixPath(stem).name for stem in stems
    )


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name, flags=re.IGNORECASE)


def _label(stem: str) -> str:
    return ("", *_LABEL.findall(stem))[-1].upper()
