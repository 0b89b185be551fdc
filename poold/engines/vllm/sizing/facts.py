"""Works out from config.json what vLLM will need for a model."""

from collections.abc import Sequence
from math import gcd

from attrs import evolve

from poold.domain.models.facts import CacheShape, Layers, ModelFacts
from poold.domain.models.profile import WeightsKind, label_in
from poold.engines.flags import count_of, is_given, value_of
from poold.engines.vllm import flags
from poold.engines.vllm.names import OLD_TASK_FLAG, Flag
from poold.engines.vllm.sizing.layers import LayerReader
from poold.engines.vllm.sizing.model_config import (
    Table,
    attention_heads,
    count,
    hidden_size,
    language_model,
    layer_count,
    table,
)
from poold.weights.files import ModelFiles

_DTYPE_BYTES = {"float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}
# What is left of 16-bit weights that are quantized while they load. Embeddings stay as they were.
_QUANTIZED_ON_LOAD = {"fp8": 0.6, "bitsandbytes": 0.4}
_ENCODERS = ("bert", "mpnet", "electra", "clip", "siglip")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
)
_UNKNOWN_SHAPE = "poold does not understand this architecture, so the cache gets what room there is"
_MOST_ADAPTER_BYTES = 1 << 50


def facts_of(
    files: ModelFiles, args: Sequence[str], draft_files: ModelFiles | None = None, *, has_adapters: bool = False
) -> ModelFacts:
    outer = table(files.configs, "config.json") | flags.config_overrides(args)
    config = language_model(outer)
    stored = table(config, "quantization_config") or table(table(files.configs, "hf_quant_config.json"), "quantization")
    on_load = value_of(args, Flag.QUANTIZATION, Flag.Q)
    quantized = bool(stored) or on_load is not None
    if not files.weights_bytes:
        return ModelFacts(quantized=quantized)

    # By default vLLM computes in 16 bits, whatever the files hold.
    value_bytes = _DTYPE_BYTES.get(value_of(args, Flag.DTYPE) or "", 2)
    stored_bytes = _DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
    scale = 1 if stored else value_bytes / stored_bytes * _QUANTIZED_ON_LOAD.get(on_load or "", 1)
    weights = int(files.weights_bytes * scale)
    if has_adapters or is_given(args, Flag.ENABLE_LORA):
        weights += _adapter_values(config, args) * value_bytes
    shape, doubt = _cache_of(config, args, value_bytes, _cache_bytes(stored, args) or value_bytes)
    if draft_files:
        draft = facts_of(draft_files, flags.shared_with_draft(args))
        weights += draft.weights_bytes or 0
        shape = evolve(shape, layers=_joined(shape.layers, draft.cache.layers if draft.cache else ()))
    return ModelFacts(
        weights_bytes=weights,
        kv_bytes_per_token=sum(each.count * each.token_bytes for each in shape.layers if each.grows),
        cache=shape,
        doubt=doubt,
        context=count(table(files.configs, "sentence_bert_config.json"), "max_seq_length") or _context(config),
        attention_heads=attention_heads(config),
        kv_heads=gcd(*(each.kv_heads for each in shape.layers)),
        quantized=quantized,
        kind=WeightsKind(
            family=label_in(outer.get("model_type")),
            quantisation=label_in(stored.get("quant_method") or stored.get("quant_algo") or on_load).upper(),
        ),
        sees_images="vision_config" in config,
        task=_task(outer, files, args),
        offloaded_bytes=flags.offloaded_bytes(args),
        cache_bytes=flags.cache_bytes(args),
    )


def _task(config: Table, files: ModelFiles, args: Sequence[str]) -> str:
    """A guess, until the engine's warm-up has shown it."""
    architecture = str(config.get("architectures") or config.get("model_type")).lower()
    if "whisper" in architecture:
        return "transcription"
    if "forsequenceclassification" in architecture:
        return "rerank" if len(table(config, "id2label")) == 1 else "classification"
    pools = value_of(args, Flag.RUNNER) == "pooling" or value_of(args, OLD_TASK_FLAG, Flag.CONVERT) == "embed"
    if pools or files.has_pooling or any(family in architecture for family in _ENCODERS):
        return "embeddings"
    has_template = files.template or files.has_mistral_tokenizer or is_given(args, Flag.CHAT_TEMPLATE)
    return "chat" if has_template or "deepseek" in architecture else "completions"


def _cache_of(config: Table, args: Sequence[str], value_bytes: int, cache_bytes: int) -> tuple[CacheShape, str | None]:
    if any(family in str(config.get("model_type")) for family in _ENCODERS):
        return CacheShape(), None
    state_dtype = value_of(args, Flag.MAMBA_SSM_CACHE_DTYPE)
    reader = LayerReader(config, value_bytes, cache_bytes, None if state_dtype == "auto" else state_dtype)
    speculation = flags.speculation(args)
    predicts = "mtp" in str(speculation.get("method"))
    layers = reader.read(min(count(config, "num_nextn_predict_layers", "mtp_num_hidden_layers"), 8) if predicts else 0)
    if not layers or not all(each.token_bytes or each.state_bytes for each in layers):
        return CacheShape(), _UNKNOWN_SHAPE
    if is_given(args, Flag.DISABLE_SLIDING_WINDOW, Flag.DISABLE_HYBRID_KV_CACHE_MANAGER):
        layers = _joined([evolve(each, window=None) for each in layers])
    shape = CacheShape(
        layers=layers,
        block_tokens=count_of(args, Flag.BLOCK_SIZE) or None,
        batch_tokens=flags.size_of(args, Flag.MAX_NUM_BATCHED_TOKENS),
        caches_prefixes=not is_given(args, Flag.NO_ENABLE_PREFIX_CACHING),
        speculative_tokens=count(speculation, "num_speculative_tokens"),
        packed=reader.is_compressed,
    )
    return shape, next(iter(reader.doubts), None)


def _joined(*groups: Sequence[Layers]) -> tuple[Layers, ...]:
    counts: dict[Layers, int] = {}
    for each in (each for group in groups for each in group):
        kind = evolve(each, count=1)
        counts[kind] = counts.get(kind, 0) + each.count
    return tuple(evolve(kind, count=number) for kind, number in counts.items())


def _cache_bytes(quantization: Table, args: Sequence[str]) -> int | None:
    """The bytes of one value in the cache, if they differ from those of the weights' type."""
    if (given := value_of(args, Flag.KV_CACHE_DTYPE) or "auto") != "auto":
        return 1 if given.startswith(("fp8", "int8")) else _DTYPE_BYTES.get(given)
    scheme = table(quantization, "kv_cache_scheme")
    return 1 if scheme.get("num_bits") == 8 or str(quantization.get("kv_cache_quant_algo")).upper() == "FP8" else None


def _adapter_values(config: Table, args: Sequence[str]) -> int:
    """vLLM reserves two thin matrices beside every projection, for each adapter that can be in a batch."""
    hidden = hidden_size(config)
    experts = count(config, "num_experts", "num_local_experts", "n_routed_experts") or 1
    inner = count(config, "moe_intermediate_size", "intermediate_size") or 4 * hidden
    edges = layer_count(config) * (8 * hidden + 3 * experts * (hidden + inner))
    slots = (count_of(args, Flag.MAX_LORAS) or 1) * (count_of(args, Flag.MAX_LORA_RANK) or 16)
    return min(edges * slots, _MOST_ADAPTER_BYTES)


def _context(config: Table) -> int:
    # Multimodal configs leave out what equals their family's default, which is long.
    context = count(config, *_CONTEXT_KEYS) or (131_072 if "text_config" in config else 2048)
    rope = table(config, "rope_scaling") or table(config, "rope_parameters")
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    stretched = kind in ("linear", "dynamic") and "gemma3" not in str(config.get("model_type"))
    return int(context * factor) if stretched and isinstance(factor, int | float) and 1 <= factor <= 4096 else context
