"""Whether vLLM can use a model's LoRA adapters, and the rank that it must be started for."""

import re
import sys
from collections.abc import Iterator, Mapping

from poold.domain.models.spec import Spec, is_hub_id
from poold.engines.flags import count_of
from poold.engines.vllm.names import Flag
from poold.engines.vllm.sizing.model_config import Table, count, hidden_size, language_model, layer_count, table
from poold.weights.files import AdapterFiles, ModelFiles

DEFAULT_RANK = 16
_RANKS = (DEFAULT_RANK, 32, 64, 128, 256, 320, 512)
_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")
# In a lora_A these take the hidden state, and in a lora_B the others give it.
_TAKES_HIDDEN = re.compile(r"\.(q|k|v|gate|up)_proj\.lora_A")
_GIVES_HIDDEN = re.compile(r"\.(o|down)_proj\.lora_B")
_KNOWN_TENSOR = re.compile(
    r"(^|\.)(lora_[AB]\.weight|lora_embedding_[AB]|(score|classifier)\.(weight|bias)"
    r"|(embed_tokens|lm_head)\.base_layer\.weight)$"
)
# A model's code may tell vLLM to skip the tensors of such parts.
_SIDE_PART = re.compile("mtp|vis|audio|encoder")
_MERGE = "Merge it into the model, and serve the result"
_HEADS = ("classifier", "score")
_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias in its matrices (lora_bias)",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "layer_replication",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
# The others, such as PiSSA, change the base model's weights.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")


def rank_for(spec: Spec, files: ModelFiles) -> int:
    highest = max((_rank_of(each) for each in files.adapters if each), default=0)
    fitting = next((rank for rank in _RANKS if rank >= highest), _RANKS[-1])
    return (count_of(spec.args, Flag.MAX_LORA_RANK) or fitting) if spec.loras else 0


def bad_adapters(spec: Spec, files: ModelFiles) -> dict[str, str]:
    return {
        name: f"The adapter {name!r} ({source}) {fault}."
        for (name, source), adapter in zip(spec.loras.items(), files.adapters, strict=False)
        if adapter and (fault := next(_faults(adapter, spec, files), None))
    }


def _rank_of(adapter: AdapterFiles) -> int:
    by_module = table(adapter.config, "rank_pattern")
    return max([count(adapter.config, "r"), *(count(by_module, name) for name in by_module)])


def _faults(adapter: AdapterFiles, spec: Spec, files: ModelFiles) -> Iterator[str]:
    config, rank, limit = adapter.config, _rank_of(adapter), count_of(spec.args, Flag.MAX_LORA_RANK)
    if adapter.damage:
        yield f"cannot be read: {adapter.damage}"
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        yield f"is of the type {str(kind)[:40]!r}, and vLLM takes only LoRA"
    if not count(config, "r"):
        yield "has an adapter_config.json that gives no rank as r"
    yield from _refused_features(config)
    if rank > (limit or _RANKS[-1]):
        bound = f"{Flag.MAX_LORA_RANK} in args is {limit}" if limit else f"vLLM takes up to {_RANKS[-1]}"
        yield f"has rank {rank}, and {bound}"
    if not (adapter.has_weights or spec.fake):
        yield "has no adapter_model.safetensors"
    base = str(config.get("base_model_name_or_path") or "")
    if not _fits(adapter, files):
        yield f"was made for {base[:200] or 'another model'}: its matrices do not fit {spec.source}"
    if spec.model_name and "/" in base and is_hub_id(base) and not _are_kin(base, spec.model_name):
        fix = "If it does suit this model, correct base_model_name_or_path in its adapter_config.json"
        yield f"was made for {base}, and not for {spec.model_name}. {fix}"
    yield from _bad_settings(config)
    yield from _bad_tensors(adapter.shapes, files, rank_for(spec, files))


def _refused_features(config: Table) -> Iterator[str]:
    yield from (f"uses {feature}, which vLLM cannot load" for key, feature in _REFUSED.items() if config.get(key))
    saved = config.get("modules_to_save") or []
    heads = (*_HEADS, "pre_classifier") if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS") else _HEADS
    if whole := [str(each) for each in (saved if isinstance(saved, list) else [saved]) if each not in heads]:
        yield f"replaces {', '.join(whole)[:200]} (modules_to_save), which vLLM cannot load. {_MERGE}"
    if (bias := config.get("bias", "none")) != "none":
        yield f"has trained biases (bias is {str(bias)[:40]!r}), which vLLM cannot load. {_MERGE}"
    if isinstance(init := config.get("init_lora_weights"), str) and init.lower() not in _PLAIN_INITS:
        fix = "Convert it to a plain LoRA with PEFT"
        yield f"has init_lora_weights {init[:40]!r}, which changes the base model, so vLLM cannot load it. {fix}"


def _bad_settings(config: Table) -> Iterator[str]:
    if "target_modules" not in config:
        yield "has an adapter_config.json with no target_modules"
    if not _is_finite(config.get("lora_alpha")):
        yield "has an adapter_config.json that gives no finite number as lora_alpha"
    ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
    if not isinstance(ranks, dict) or not all(count(ranks, name) for name in ranks):
        yield "has a rank_pattern whose ranks are not all positive whole numbers"
    if not isinstance(alphas, dict) or not all(map(_is_finite, alphas.values())):
        yield "has an alpha_pattern whose values are not all finite numbers"


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _bad_tensors(shapes: Mapping[str, tuple[int, ...]], files: ModelFiles, limit: int) -> Iterator[str]:
    vocabulary = count(language_model(table(files.configs, "config.json")), "vocab_size")
    for name, shape in shapes.items():
        if _SIDE_PART.search(name):
            continue
        if not _KNOWN_TENSOR.search(name):
            yield f"holds {name[:200]}, which is not a LoRA matrix, so vLLM cannot load it. {_MERGE}"
        if (other := re.sub(r"(?<=lora_)(embedding_)?([AB])\b", _other_matrix, name)) not in shapes:
            yield f"lacks the matrix {other[:200]}"
        if name.endswith("lora_embedding_A") and vocabulary and (tokens := max(shape, default=0)) > vocabulary:
            yield f"was trained with {tokens:,} tokens, and the model's vocabulary has {vocabulary:,}. {_MERGE}"
        # The matrices of experts may be stacked.
        if name.endswith("lora_A.weight") and "experts" not in name and len(shape) == 2 and shape[0] > limit:
            yield f"has a matrix of rank {shape[0]}, which is more than its adapter_config.json says"


def _other_matrix(found: re.Match[str]) -> str:
    return f"{found[1] or ''}{'B' if found[2] == 'A' else 'A'}"


def _fits(adapter: AdapterFiles, files: ModelFiles) -> bool:
    config = language_model(table(files.configs, "config.json"))
    width, layers = hidden_size(config), layer_count(config)
    for name, shape in adapter.shapes.items():
        if width and layers and (layer := _LAYER.search(name)) and not _SIDE_PART.search(name):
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
