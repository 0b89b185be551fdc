"""Writes a llama model of a few hundred KB, whose random weights make it say letters and never stop."""

import string

import gguf
import numpy as np

LAYERS, WIDTH, HEADS, KV_HEADS = 2, 64, 4, 2
KV_BYTES_PER_TOKEN = LAYERS * 2 * KV_HEADS * (WIDTH // HEADS) * 2
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_model(path, *, context=512, tensors_per_file=0):
    """Return the path to load, which for a split model is that of its first file."""
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_file)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    kinds = gguf.TokenType
    unspoken = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    unspoken += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    vocabulary = unspoken + [(letter, kinds.NORMAL) for letter in "▁" + string.ascii_lowercase]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([token for token, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])
    writer.add_token_scores([0.0] * len(vocabulary))
    writer.add_chat_template(TEMPLATE)

    for name, tensor in _weights(len(vocabulary), len(unspoken)).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    first = writer.format_shard_names(path)[0]
    _write(writer)
    return first


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(tokens, unspoken):
    normal = np.random.default_rng(0).normal
    kv_width = KV_HEADS * WIDTH // HEADS
    output = normal(0, 2, (tokens, WIDTH))
    # These score 0, far below the best letter.
    output[:unspoken] = 0
    weights = {"token_embd": normal(0, 1, (tokens, WIDTH)), "output_norm": np.ones(WIDTH), "output": output}
    rows = {"attn_q": WIDTH, "attn_k": kv_width, "attn_v": kv_width, "attn_output": WIDTH}
    rows |= {"ffn_gate": 2 * WIDTH, "ffn_up": 2 * WIDTH}
    for layer in range(LAYERS):
        weights |= {f"blk.{layer}.{name}": normal(0, 0.2, (count, WIDTH)) for name, count in rows.items()}
        weights[f"blk.{layer}.ffn_down"] = normal(0, 0.2, (WIDTH, 2 * WIDTH))
        weights |= {f"blk.{layer}.{name}_norm": np.ones(WIDTH) for name in ("attn", "ffn")}
    return weights


def write_encoder(path, *, context):
    """A BERT model, which has no cache. Each "a " is one token."""
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    vocabulary = [*(f"[{number}]" for number in range(104)), "▁a"]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(vocabulary)
    writer.add_token_type_count(2)
    writer.add_bos_token_id(101)
    writer.add_eos_token_id(102)

    normal = np.random.default_rng(0).normal
    rows = {"token_embd": len(vocabulary), "token_types": 2, "position_embd": context}
    layer = [f"blk.0.{name}" for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")]
    norms = ["token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"]
    weights = {f"{name}.weight": (count, WIDTH) for name, count in (rows | dict.fromkeys(layer, WIDTH)).items()}
    weights |= {f"{name}.weight": WIDTH for name in norms} | {f"{name}.bias": WIDTH for name in norms + layer}
    for name, shape in weights.items():
        writer.add_tensor(name, normal(0, 0.2, shape).astype(np.float32))
    _write(writer)
    return path
