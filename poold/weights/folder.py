"""Which of a model's files matter, and what they say. Every function here blocks."""

import json
import math
import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any

from poold.weights.damage import IS_LFS_POINTER, LFS_POINTER, Damaged, check_present, read_shapes

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
THINKS = re.compile(
    r"<(?:seed:|mm:|ifm\|)?think>|\[THINK\]|<\|channel>|<\|think\|>|<\|START_THINKING\|>|<\|plamo:begin_think"
)
"""Found in the chat template of a model that reasons before it answers."""
SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md")
_CONFIGS = ("config.json", "sentence_bert_config.json", "hf_quant_config.json")
# In the order in which Transformers prefers them.
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
# In the order in which vLLM prefers them.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_SHARD = re.compile(r"(.*?)([0-9]{1,6})(-of-([0-9]{1,6})\..*)")
# Other keys may be infinite, as Mamba's time_step_limit is.
_FINITE_KEYS = re.compile(r"(size|heads?|layers?|dim|embd|embeddings|positions|experts|window|factor|theta|eps)$")
_VARIANT = re.compile(r"\.(fp32|fp16|bf16)[.-]")


class Rigour(StrEnum):
    """How much is asked of a model's weights."""

    NONE = "none"
    """The engine loads them in a way of its own."""
    PLACEHOLDERS = "placeholders"
    """All must be there, but a file in no known format is taken at its size."""
    FULL = "full"


class FilesError(Exception):
    def __init__(self, kind: str, detail: str = "") -> None:
        self.report = {"problem": kind, "detail": detail}


def weight_files(names: Iterable[str], indexed: Collection[str] = ()) -> list[str]:
    """The one set of weights that vLLM loads, out of the several that a model may ship."""
    top = sorted(name for name in names if "/" not in name)
    safetensors = [name for name in top if name.endswith(".safetensors")]
    consolidated = [name for name in safetensors if name.startswith("consolidated")]
    sharded = [name for name in safetensors if name not in consolidated]
    pickled = [name for name in top if name.endswith((".bin", ".pt")) and not name.startswith(("training", "optim"))]
    sharded = [name for name in sharded if name in indexed] or sharded
    chosen = (consolidated if "params.json" in top else []) or sharded or consolidated or pickled
    return [name for name in chosen if not _VARIANT.search(name)] or chosen


def read_folder(folder: Path, rigour: Rigour, *, must_have_weights: bool = False) -> tuple[list[Path], dict[str, Any]]:
    """As `read_model`, for files on this host, which must be whole."""
    # An empty folder counts as missing, since that is how a mount point looks before the mount.
    if not folder.exists() or not any(each.exists() for each in folder.iterdir()):
        raise FilesError("no_path")
    # On some disks, macOS puts a hidden file of its own beside each one that it copies.
    paths = [each for each in (*folder.iterdir(), *folder.glob("*/*.safetensors")) if not each.name.startswith(".")]
    names = [str(each.relative_to(folder)) for each in paths if each.exists() or rigour is not Rigour.NONE]
    name = ""
    try:
        for name in names:
            if name.endswith(SUPPORT_FILES) and not name.endswith(".md"):
                check_present(folder / name)
        weights, found = read_model(names, folder.joinpath, rigour)
        for name in weights if rigour is not Rigour.NONE else ():
            read_shapes(folder / name, placeholders=rigour is Rigour.PLACEHOLDERS)
    except Damaged as damage:
        raise FilesError("incomplete", f"{name} {damage}") from None
    # Without a config it is no model that poold knows, and is left to the engine.
    is_judged = must_have_weights and rigour is Rigour.FULL and "config.json" in names
    if is_judged and not weights and not any(map(_may_hold_weights, paths)):
        raise FilesError("incomplete", "it has no weights, such as model.safetensors")
    return [folder / name for name in weights], found


def _may_hold_weights(path: Path) -> bool:
    return path.suffix in (".gguf", ".pth", ".safetensors") or (path.is_dir() and path.name != "1_Pooling")


def read_model(
    names: Collection[str], path_of: Callable[[str], Path], rigour: Rigour
) -> tuple[list[str], dict[str, Any]]:
    """The model's weight files, and the fields of `ModelFiles` that its small files give."""
    index = _read_json(path_of(INDEX)) if INDEX in names else None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    indexed = {posixpath.normpath(str(each)) for each in shards.values()} if isinstance(shards, dict) else set()
    weights = weight_files(names, indexed)
    if rigour is not Rigour.NONE:
        # The index does not speak of Mistral's own format, or of pickled weights.
        if indexed and not any(each.startswith("consolidated") or each.endswith((".bin", ".pt")) for each in weights):
            weights = sorted(indexed)
        elif numbered := _all_shards(weights):
            weights = numbered
        if missing := [name for name in weights if name not in names]:
            more = f", and so are {len(missing) - 1} more of its {len(weights)} shards" if missing[1:] else ""
            raise FilesError("incomplete", f"{missing[0][:200]} is missing{more}")
    templates = (_read_template(path_of(name)) for name in _TEMPLATES if name in names)
    return weights, {
        "configs": {name: _read_config(path_of(name)) for name in _CONFIGS if name in names},
        "template": next(filter(None, templates), ""),
        "has_mistral_tokenizer": any(name.startswith(("tekken", "tokenizer.model.v")) for name in names),
        "has_pooling": "modules.json" in names or "sentence_bert_config.json" in names,
    }


def _all_shards(weights: list[str]) -> list[str]:
    """`weights`, and the others that their names promise. Some models count from 0."""
    shards = [found for name in weights if (found := _SHARD.fullmatch(name))]
    from_zero = {(each[1], each[3]) for each in shards if not int(each[2])}
    series = {(each[1], each[3]): each for each in shards}
    promised = (
        f"{each[1]}{number + (key not in from_zero):0{len(each[2]) if len(each[2]) > 2 else 1}}{each[3]}"
        for key, each in series.items()
        for number in set(range(int(each[4])))
        - {int(other[2]) - (key not in from_zero) for other in shards if (other[1], other[3]) == key}
    )
    return sorted({*weights, *promised})


def read_adapter(config_path: Path, *, is_local: bool, placeholders: bool = False) -> dict[str, Any]:
    """The fields of `AdapterFiles`."""
    found: dict[str, Any] = {"has_weights": True}
    try:
        found["config"] = _read_config(config_path)
    except FilesError as problem:
        return found | {"damage": problem.report["detail"]}
    if is_local:
        paths = [each for each in map(config_path.with_name, _ADAPTER_WEIGHTS) if each.is_symlink() or each.exists()]
        found["has_weights"] = bool(paths)
        try:
            found["shapes"] = read_shapes(paths[0], placeholders=placeholders) if paths else {}
        except Damaged as damage:
            found["damage"] = f"{paths[0].name} {damage}"
    return found


def _read_config(path: Path) -> dict[str, Any]:
    if not isinstance(config := _read_json(path), dict):
        raise FilesError("unreadable", f"{path.name} is not a JSON object")
    tables = [config]
    while tables:
        for key, value in tables.pop().items():
            if isinstance(value, dict):
                tables.append(value)
            elif isinstance(value, float) and not math.isfinite(value) and _FINITE_KEYS.search(key):
                raise FilesError("unreadable", f"{path.name} gives {key[:80]} as {value}, which is not a finite number")
    return config


def _read_template(path: Path) -> str:
    if path.suffix == ".jinja":
        return path.read_text("utf-8", errors="replace")
    config = _read_json(path)
    template = config.get("chat_template") if isinstance(config, dict) else None
    if isinstance(template, list):
        # A model may have several, of which one is for tools.
        return "\n".join(str(each.get("template")) for each in template if isinstance(each, dict))
    return template if isinstance(template, str) else ""


def _read_json(path: Path) -> Any:
    if (data := path.read_bytes()).startswith(LFS_POINTER):
        raise FilesError("incomplete", f"{path.name} {IS_LFS_POINTER}")
    try:
        # Like the engines, this takes only UTF-8 with no byte order mark.
        return json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        is_encoding = isinstance(error, UnicodeError) or data.startswith(BOM_UTF8) or b"\0" in data[:2]
        cause = "save it as UTF-8 with no byte order mark" if is_encoding else error
        raise FilesError("unreadable" if data else "incomplete", f"{path.name} is not valid JSON ({cause})") from None
