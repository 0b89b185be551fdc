"""Which of a model's files matter, and what they say. This runs in the job's process."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
THINKS = re.compile(r"<think>|\[THINK\]|<\|channel>|<\|think\|>|<seed:think>")
"""Found in the chat template of a model that reasons before it answers."""
SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md")
_CONFIGS = ("config.json", "sentence_bert_config.json", "hf_quant_config.json")
# In the order in which Transformers prefers them.
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_LONGEST_HEADER = 32 << 20
_VARIANT = re.compile(r"\.(fp32|fp16|bf16)[.-]")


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


def read_model(names: Collection[str], path_of: Callable[[str], Path]) -> tuple[list[str], dict[str, Any]]:
    """The model's weight files, and the fields of `ModelFiles` that its small files give."""
    index = _read_json(path_of(INDEX)) if INDEX in names else None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    weights = weight_files(names, set(map(str, shards.values())) if isinstance(shards, dict) else ())
    templates = (_read_template(path_of(name)) for name in _TEMPLATES if name in names)
    return weights, {
        "configs": {name: _read_json(path_of(name)) for name in _CONFIGS if name in names},
        "template": next(filter(None, templates), ""),
        "has_mistral_tokenizer": any(name.startswith(("tekken", "tokenizer.model.v")) for name in names),
        "has_pooling": "modules.json" in names or "sentence_bert_config.json" in names,
    }


def read_adapter(config_path: Path, *, is_local: bool) -> dict[str, Any]:
    """The fields of `AdapterFiles`."""
    try:
        config = json.loads(config_path.read_bytes())
    except (ValueError, RecursionError):
        config = None
    found: dict[str, Any] = {"config": config if isinstance(config, dict) else {}}
    if is_local:
        found["has_weights"] = any(config_path.parent.glob("adapter_model.*"))
        if (weights := config_path.with_name("adapter_model.safetensors")).exists():
            found["shapes"] = _shapes_in(weights)
    return found


def _shapes_in(path: Path) -> dict[str, list[int]] | None:
    """None if the file is damaged or cut short."""
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        length = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(length, _LONGEST_HEADER)))
        tensors.pop("__metadata__", None)
        if 8 + length + max(each["data_offsets"][1] for each in tensors.values()) <= path.stat().st_size:
            return {name: list(map(int, each["shape"])) for name, each in tensors.items()}
    return None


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
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FilesError("unreadable", f"{path.name} is not valid JSON ({error})") from None
