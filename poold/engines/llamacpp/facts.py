"""Works out from a GGUF header what llama.cpp will need for a model."""

import re
from collections.abc import Sequence
from typing import Any

from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import WeightsKind, label_in
from poold.domain.models.spec import Spec
from poold.engines.flags import count_of, flags_in, is_given, number_or_text, value_of
from poold.engines.llamacpp.flags import ALL_LAYERS, contexts, embeds, keeping_in_ram
from poold.util.units import GIB
from poold.weights.files import ModelFiles
from poold.weights.folder import THINKS

# The bytes that 32 values of the KV cache take.
_BLOCK_BYTES = {"f32": 128, "f16": 64, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18}
# A CUDA context and the compute buffers.
_OVERHEAD = GIB
# The compute buffers grow with the batch, so a longer one must be asked for.
_DEFAULT_LONGEST_BATCH = 8192
_ASSUMED_VOCABULARY = 152_000
_LAST_TOKEN_POOLING = 3
# In the order of their numbers in `general.file_type`. A dash stands for a number that is out of use.
_FILE_TYPES = """
    F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K IQ2_XXS IQ2_XS
    Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - TQ1_0 TQ2_0 MXFP4_MOE
"""
_QUANTISATIONS = {number: name for number, name in enumerate(_FILE_TYPES.split()) if name != "-"}


def facts_of(files: ModelFiles, spec: Spec, args: Sequence[str]) -> ModelFacts:
    """`args` holds all of the server's settings, wherever they are given."""
    header = files.configs["gguf"]
    # The output layer is offloaded as one more.
    layers = _number(header, "block_count") + 1
    template = str(header.get("tokenizer.chat_template"))
    context = _context(header, spec, args)
    batch = min(context, spec.max_model_len or context) if takes_inputs_whole(header, args) else 0
    # Only the user knows what such flags leave on the GPU. Half of the share that they give is taken for it.
    in_ram = (files.weights_bytes or 0) - spec.memory_gib * GIB / 2 if spec.memory_gib and keeping_in_ram(args) else 0
    return ModelFacts(
        sees_images=files.has_projector or is_given(args, "--mmproj", "-mm"),
        template_has_tools="tool" in template,
        thinks=THINKS.search(template) is not None,
        kind=_kind_of(header),
        weights_bytes=files.weights_bytes,
        kv_bytes_per_token=_kv_bytes_per_token(header, args) * contexts(args),
        context=context,
        overhead_bytes=_OVERHEAD + _batch_bytes(header, batch),
        offloaded_bytes=max(int(in_ram), 0),
        fixed_cache=True,
        share_on_gpus=min(gpu_layers(spec, args) / layers, 1),
    )


def gpu_layers(spec: Spec, args: Sequence[str]) -> int:
    if spec.gpu_layers is not None:
        return spec.gpu_layers
    return given if isinstance(given := number_or_text(value_of(args, "--n-gpu-layers") or ""), int) else ALL_LAYERS


def has_cache(header: dict[str, Any]) -> bool:
    return header.get("attention.causal") is not False


def takes_inputs_whole(header: dict[str, Any], args: Sequence[str]) -> bool:
    """Whether an input must fit in one batch. Only the vector of a last token can be computed in steps."""
    pooling = value_of(args, "--pooling")
    by_last_token = pooling == "last" if pooling else header.get("pooling_type") == _LAST_TOKEN_POOLING
    is_reranker = is_given(args, "--rerank", "--reranking")
    return embeds(args) and (is_reranker or not (by_last_token and has_cache(header)))


def _kind_of(header: dict[str, Any]) -> WeightsKind:
    family, size = (label_in(header.get(f"general.{key}")) for key in ("architecture", "size_label"))
    file_type = max(_numbers(header, "general.file_type"), default=-1)
    return WeightsKind("gguf", family, size, _QUANTISATIONS.get(file_type, ""))


def _context(header: dict[str, Any], spec: Spec, args: Sequence[str]) -> int:
    """The longest request that the server can be made to take."""
    context = _number(header, "context_length")
    for flag, value in flags_in(args):
        if flag == "--override-kv" and (found := re.search(r"(?:^|,)[\w-]+\.context_length=int:(\d{1,9})", value)):
            context = int(found[1])
        elif flag.startswith(("--rope-", "--yarn-")):
            # Some builds then go beyond the trained context. The server is asked once it runs.
            context = max(context, spec.max_model_len or 0)
    limits = [context, 0 if spec.max_model_len else count_of(args, "--ctx-size", "-c") // contexts(args)]
    if takes_inputs_whole(header, args):
        limits.append(count_of(args, "--ubatch-size", "-ub") or spec.max_model_len or _DEFAULT_LONGEST_BATCH)
        limits.append(count_of(args, "--batch-size", "-b"))
    return min(filter(None, limits), default=0)


def _batch_bytes(header: dict[str, Any], tokens: int) -> int:
    """One layer's activations, the attention mask, and a decoder's logits."""
    values = 8 * _number(header, "embedding_length") + 3 * _number(header, "feed_forward_length") + 2 * tokens
    logits = (_number(header, "vocab_size") or _ASSUMED_VOCABULARY) if has_cache(header) else 0
    return 4 * tokens * (values + logits)


def _kv_bytes_per_token(header: dict[str, Any], args: Sequence[str]) -> int:
    """Sliding-window layers count in full, which errs towards too much memory."""
    heads = _number(header, "attention.head_count")
    if not heads or not has_cache(header):
        return 0
    if len(by_layer := _numbers(header, "attention.head_count_kv")) > 1:
        kv_heads = sum(by_layer)
    else:
        # The other layers of a hybrid model keep a small state, which the overhead covers.
        attending = _number(header, "block_count") // (_number(header, "full_attention_interval") or 1)
        kv_heads = max(by_layer, default=heads) * attending
    head_size = _number(header, "embedding_length") // heads

    def block_bytes(length_key: str, *flags: str) -> int:
        return (_number(header, length_key) or head_size) * _BLOCK_BYTES.get(value_of(args, *flags) or "", 64)

    keys = block_bytes("attention.key_length", "--cache-type-k", "-ctk")
    values = block_bytes("attention.value_length", "--cache-type-v", "-ctv")
    return min(kv_heads * (keys + values) // 32, GIB)


def _numbers(header: dict[str, Any], key: str) -> list[int]:
    """A key holds one number for the model, or one for each layer."""
    value = header.get(key)
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and 0 <= each < GIB]


def _number(header: dict[str, Any], key: str) -> int:
    return max(_numbers(header, key), default=0)
