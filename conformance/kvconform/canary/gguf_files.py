"""Writes the canary and its adapters as GGUF, for llama.cpp and Ollama."""

from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType
from gguf.quants import quantize

from kvconform.canary import vocabulary
from kvconform.canary.families import ATTENTION, MAMBA_KERNEL, WINDOW, Family
from kvconform.canary.tables import KV_HEADS, READS
from kvconform.canary.weights import LORA_RANK, lora_weights, states
from kvconform.canary.weights.attention import HEAD_SIZE, ROPE_BASES
from kvconform.canary.weights.mlp import NEURONS
from kvconform.canary.weights.residual import NORM_EPSILON, Floats, Tensors, width_of

_ARCHITECTURES = {"llama": "llama", "gemma3": "gemma3", "lfm2": "lfm2", "mamba": "granitehybrid"}
_TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def write_model(file: Path, family: Family, weights: Tensors, dtype: str) -> None:
    tensor_type, file_type = _TYPES[dtype]
    with closing(GGUFWriter(file, _ARCHITECTURES[family.name])) as writer:
        writer.add_name("canary")
        writer.add_file_type(file_type)
        _describe_attention(writer, family)
        _describe_other_layers(writer, family)
        _describe_tokenizer(writer)
        for name, tensor in weights.items():
            # llama.cpp computes norms and convolutions in float32 alone.
            is_matrix = tensor.ndim == 2 and not name.endswith(("conv.weight", "conv1d.weight"))
            kind = tensor_type if is_matrix else GGMLQuantizationType.F32
            if family.name == "lfm2" and name == "output_norm.weight":
                name = "token_embd_norm.weight"
            shaped = _shaped(family, name, tensor).astype(np.float32)
            writer.add_tensor(name, quantize(shaped, kind), raw_dtype=kind)
        _finish(writer)


def write_adapter(file: Path, family: Family, adapter: int) -> None:
    with closing(GGUFWriter(file, _ARCHITECTURES[family.name])) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", LORA_RANK)
        for layer, (a, b) in lora_weights(family, adapter).items():
            writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_a", a.astype(np.float32))
            writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_b", b.astype(np.float32))
        _finish(writer)


def _shaped(family: Family, name: str, tensor: Floats) -> Floats:
    if family.name in ("llama", "mamba") and name.endswith(("attn_q.weight", "attn_k.weight")):
        # For these architectures, llama.cpp's RoPE pairs each channel with its neighbour.
        halves = tensor.reshape(-1, 2, HEAD_SIZE // 2, tensor.shape[1])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if name.endswith(("ssm_a", "ssm_d")):
        return tensor[:, None]
    if name.endswith("ssm_norm.weight"):
        return tensor[None, :]
    return tensor


def _describe_attention(writer: GGUFWriter, family: Family) -> None:
    kv_heads = [KV_HEADS if kind in ATTENTION else 0 for kind in family.layers]
    writer.add_context_length(vocabulary.CONTEXT)
    writer.add_head_count(READS)
    writer.add_head_count_kv(KV_HEADS if all(kv_heads) else kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_rope_freq_base(ROPE_BASES["full"])
    if "window" in family.layers:
        writer.add_sliding_window(WINDOW)


def _describe_other_layers(writer: GGUFWriter, family: Family) -> None:
    writer.add_block_count(len(family.layers))
    writer.add_embedding_length(width_of(family))
    writer.add_feed_forward_length(NEURONS)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    if "convolution" in family.layers:
        writer.add_shortconv_l_cache(states.CONVOLUTION_KERNEL)
    if "mamba" in family.layers:
        writer.add_ssm_conv_kernel(MAMBA_KERNEL)
        writer.add_ssm_inner_size(states.MAMBA_WIDTH)
        writer.add_ssm_state_size(states.MAMBA_STATE_SIZE)
        writer.add_ssm_time_step_rank(states.MAMBA_HEADS)
        writer.add_ssm_group_count(1)
        writer.add_rope_scaling_finetuned(True)  # Granite has no RoPE without it.


def _describe_tokenizer(writer: GGUFWriter) -> None:
    texts = list(vocabulary.as_text(range(vocabulary.SIZE)))
    types = [TokenType.NORMAL] * vocabulary.SIZE
    for byte in vocabulary.BYTES:
        texts[byte], types[byte] = f"<0x{byte:02X}>", TokenType.BYTE
    types[vocabulary.UNKNOWN] = TokenType.UNKNOWN
    types[vocabulary.BOS] = types[vocabulary.EOS] = TokenType.CONTROL
    writer.add_vocab_size(vocabulary.SIZE)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(texts)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_scores([0.0] * vocabulary.SIZE)
    writer.add_unk_token_id(vocabulary.UNKNOWN)
    writer.add_bos_token_id(vocabulary.BOS)
    writer.add_eos_token_id(vocabulary.EOS)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(vocabulary.CHAT_TEMPLATE)


def _finish(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
