"""Works out from a GGUF header what llama.cpp will need for a model."""

from typing import Any

from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import ModelSpec
from poold.engines.flags import value_of
from poold.engines.llamacpp.flags import contexts
from poold.engines.weights.files import ModelFiles
from poold.engines.weights.folder import THINKS
from poold.util.units import GIB

# The bytes that 32 values of the KV cache take.
_BLOCK_BYTES = {"f32": 128, "f16": 64, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18}
# A CUDA context and the compute buffers.
_OVERHEAD = GIB


def facts_of(files: ModelFiles, spec: ModelSpec) -> ModelFacts:
    header = files.configs["gguf"]
    # The output layer is offloaded as one more.
    layers = _number(header, "block_count") + 1
    template = str(header.get("tokenizer.chat_template"))
    return ModelFacts(
        sees_images=files.has_projector or value_of(spec.args, "--mmproj", "-mm") is not None,
        template_has_tools="tool" in template,
        thinks=THINKS.search(template) is not None,
        weights_bytes=files.weights_bytes,
        kv_bytes_per_token=_kv_bytes_per_token(header, spec) * contexts(spec.args),
        context=_number(header, "context_length"),
        overhead_bytes=_OVERHEAD,
        fixed_cache=True,
        share_on_gpus=1 if spec.gpu_layers is None else min(spec.gpu_layers / layers, 1),
    )


def _kv_bytes_per_token(header: dict[str, Any], spec: ModelSpec) -> int:
    """Sliding-window layers count in full, which errs towards too much memory."""
    heads = _number(header, "attention.head_count")
    if not heads or header.get("attention.causal") is False:
        return 0
    if len(by_layer := _numbers(header, "attention.head_count_kv")) > 1:
        kv_heads = sum(by_layer)
    else:
        # The other layers of a hybrid model keep a small state, which the overhead covers.
        attending = _number(header, "block_count") // (_number(header, "full_attention_interval") or 1)
        kv_heads = max(by_layer, default=heads) * attending
    head_size = _number(header, "embedding_length") // heads

    def block_bytes(length_key: str, *flags: str) -> int:
        return (_number(header, length_key) or head_size) * _BLOCK_BYTES.get(value_of(spec.args, *flags) or "", 64)

    keys = block_bytes("attention.key_length", "--cache-type-k", "-ctk")
    values = block_bytes("attention.value_length", "--cache-type-v", "-ctv")
    return min(kv_heads * (keys + values) // 32, GIB)


def _numbers(header: dict[str, Any], key: str) -> list[int]:
    """A key holds one number for the model, or one for each layer."""
    value = header.get(key)
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and 0 <= each < GIB]


def _number(header: dict[str, Any], key: str) -> int:
    return max(_numbers(header, key), default=0)
