"""Writes a tiny llama model, for vLLM and for llama.cpp, that thinks, says a sentence and calls a tool.

No small trained model does all three reliably. In this one, each token alone decides the next, at any temperature.
"""

import json
from itertools import pairwise

import gguf
import numpy as np
from attrs import frozen
from safetensors.numpy import save_file

WIDTH, HEADS, CONTEXT = 256, 4, 2048
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
END = "<|im_end|>"
VLLM_FLAGS = ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes", "--enable-auto-tool-choice")
# Qwen3's format.
TEMPLATE = """{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content or '' }}\
{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@frozen
class Script:
    """The number of tokens in each part."""

    thinks: int = 3
    says: int = 3
    writes: int = 3

    @property
    def reasoning(self):
        return "".join(_words("Think", self.thinks))

    @property
    def text(self):
        return "".join(_words("Say", self.says))

    @property
    def arguments(self):
        return {"text": "".join(_words("Write", self.writes))}

    @property
    def tokens(self):
        call = ['\n{"name": "write", ', '"arguments": {"text": "', *_words("Write", self.writes), '"}}\n']
        said = ["<think>", *_words("Think", self.thinks), "</think>", *_words("Say", self.says)]
        return [*said, "<tool_call>", *call, "</tool_call>", END]

    def write_for_vllm(self, folder, ballast=WIDTH):
        folder.mkdir(exist_ok=True)
        size, plain = 256 + len(self.tokens), dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": at, "content": each, "special": each == END} | plain for at, each in enumerate(self.tokens, 256)
        ]
        model = {
            "type": "BPE",
            "vocab": {each: at for at, each in enumerate(BYTES)},
            "merges": [],
            "byte_fallback": True,
        }
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added, "model": model, "decoder": decoder}))
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float32", "vocab_size": size}
        config |= {"hidden_size": WIDTH, "intermediate_size": ballast, "num_attention_heads": HEADS}
        config |= {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT, "eos_token_id": size - 1}
        (folder / "config.json").write_text(json.dumps(config))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
        weights = self._weights(ballast)
        save_file({f"{each}.weight": weights[names.get_name(each)] for each in _TENSORS}, folder / "model.safetensors")
        return str(folder)

    def write_gguf(self, path, ballast=WIDTH):
        """`ballast` widens a layer that does nothing, which slows the model down."""
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_context_length(CONTEXT)
        writer.add_embedding_length(WIDTH)
        writer.add_block_count(1)
        writer.add_feed_forward_length(ballast)
        writer.add_head_count(HEADS)
        writer.add_layer_norm_rms_eps(1e-5)
        kinds, tokens = gguf.TokenType, BYTES + self.tokens
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([kinds.BYTE] * 256 + [kinds.USER_DEFINED] * (len(self.tokens) - 1) + [kinds.CONTROL])
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_eos_token_id(len(tokens) - 1)
        writer.add_add_bos_token(False)
        writer.add_add_space_prefix(False)
        writer.add_chat_template(TEMPLATE)
        for name, tensor in self._weights(ballast).items():
            writer.add_tensor(f"{name}.weight", tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _weights(self, ballast):
        """By their names in a GGUF file. The first 256 tokens are bytes, and the script begins after any of them."""
        size = 256 + len(self.tokens)
        embedding = np.random.default_rng(0).choice([-1.0, 1.0], (size, WIDTH))
        embedding[:256], output = embedding[0], np.zeros((size, WIDTH))
        for token, following in pairwise(range(255, size)):
            output[following] = embedding[token]
        weights = {"token_embd": embedding, "output": output}
        weights |= {name: np.ones(WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
        weights |= {f"blk.0.attn_{name}": np.zeros((WIDTH, WIDTH)) for name in ("q", "k", "v", "output")}
        weights |= {f"blk.0.ffn_{name}": np.zeros((ballast, WIDTH)) for name in ("gate", "up")}
        weights["blk.0.ffn_down"] = np.zeros((WIDTH, ballast))
        return {name: each.astype(np.float32) for name, each in weights.items()}


_LAYER = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    *("input_layernorm", "post_attention_layernorm"),
)
_TENSORS = ("model.embed_tokens", "model.norm", "lm_head", *(f"model.layers.0.{name}" for name in _LAYER))


def _words(first, count):
    return [f"{first}:", *(f" {first.lower()}{number}." for number in range(1, count))]
