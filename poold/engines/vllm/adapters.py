"""Whether vLLM can use a model's LoRA adapters, and the rank that it must be started for."""

import re
from collections.abc import Iterator

from poold.domain.models.spec import ModelSpec, is_hub_id
from poold.engines.flags import count_of
from poold.engines.vllm.model_config import count, hidden_size, language_model, layer_count, table
from poold.engines.weights.files import AdapterFiles, ModelFiles

RANK_FLAG = "--max-lora-rank"
DEFAULT_RANK = 16
_RANKS = (DEFAULT_RANK, 32, 64, 128, 256, 320, 512)
_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")
# In a lora_A these take the hidden state, and in a lora_B the others give it.
_TAKES_HIDDEN = re.compile(r"\.(q|k|v|gate|up)_proj\.lora_A")
_GIVES_HIDDEN = re.compile(r"\.(o|down)_proj\.lora_B")


def rank_for(spec: ModelSpec, files: ModelFiles) -> int:
    highest = max((_rank_of(each) for each in files.adapters if each), default=0)
    fitting = next((rank for rank in _RANKS if rank >= highest), _RANKS[-1])
    return (count_of(spec.args, RANK_FLAG) or fitting) if spec.loras else 0


def bad_adapters(spec: ModelSpec, files: ModelFiles) -> dict[str, str]:
    return {
        name: f"The adapter {name!r} ({source}) {fault}."
        for (name, source), adapter in zip(spec.loras.items(), files.adapters, strict=False)
        if adapter and (fault := next(_faults(adapter, spec, files), None))
    }


def _rank_of(adapter: AdapterFiles) -> int:
    by_module = table(adapter.config, "rank_pattern")
    return max([count(adapter.config, "r"), *(count(by_module, name) for name in by_module)])


def _faults(adapter: AdapterFiles, spec: ModelSpec, files: ModelFiles) -> Iterator[str]:
    config, rank, limit = adapter.config, _rank_of(adapter), count_of(spec.args, RANK_FLAG)
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        yield f"is of the type {str(kind)[:40]!r}, and vLLM takes only LoRA"
    if not rank:
        yield "has an adapter_config.json that is not JSON, or gives no rank as r"
    if config.get("use_dora"):
        yield "uses DoRA, which vLLM cannot load"
    if rank > (limit or _RANKS[-1]):
        yield f"has rank {rank}, and {f'{RANK_FLAG} in args is {limit}' if limit else f'vLLM takes up to {_RANKS[-1]}'}"
    if not (adapter.has_weights or spec.fake):
        yield "has no adapter_model.safetensors"
    if adapter.shapes is None and not spec.fake:
        yield "has a damaged or incomplete adapter_model.safetensors"
    base = str(config.get("base_model_name_or_path") or "")
    if not _fits(adapter, files):
        yield f"was made for {base[:200] or 'another model'}: its matrices do not fit {spec.source}"
    if spec.model_name and "/" in base and is_hub_id(base) and not _are_kin(base, spec.model_name):
        fix = "If it does suit this model, correct base_model_name_or_path in its adapter_config.json"
        yield f"was made for {base}, and not for {spec.model_name}. {fix}"


def _fits(adapter: AdapterFiles, files: ModelFiles) -> bool:
    config = language_model(table(files.configs, "config.json"))
    width, layers = hidden_size(config), layer_count(config)
    for name, shape in (adapter.shapes or {}).items():
        if width and layers and (layer := _LAYER.search(name)) and not re.search("vis|audio|encoder", name):
            edge = shape[-1:] if _TAKES_HIDDEN.search(name) else shape[:1] if _GIVES_HIDDEN.search(name) else (width,)
            if int(layer[1]) >= layers or edge != (width,):
                return False
    return True


def _are_kin(first: str, second: str) -> bool:
    """Copies and quantisations of a model keep its family and its size in their names."""
    one, other = names = [each.rpartition("/")[2].lower() for each in (first, second)]
    sizes = [set(re.findall(r"(?<![\d.])\d+(?:\.\d+)?[bm](?![a-z])", name)) for name in names]
    families = [re.match("[a-z]*", name.removeprefix("meta-")) for name in names]
    same_family = any(found and found[0] in name for found, name in zip(families, (other, one), strict=True))
    return same_family and not (all(sizes) and sizes[0].isdisjoint(sizes[1]))
