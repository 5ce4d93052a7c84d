"""Writes the canary in Hugging Face's layout, and its adapters in PEFT's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save

from kvconform.canary import vocabulary
from kvconform.canary.families import MAMBA_KERNEL, WINDOW, Family
from kvconform.canary.tables import KV_HEADS, READS
from kvconform.canary.vocabulary import as_text
from kvconform.canary.weights import LORA_RANK, lora_weights, states
from kvconform.canary.weights.attention import HEAD_SIZE, ROPE_BASES
from kvconform.canary.weights.mlp import NEURONS
from kvconform.canary.weights.residual import NORM_EPSILON, Tensors, width_of

_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_LAYER_TYPES = {
    "full": "full_attention",
    "window": "sliding_attention",
    "convolution": "conv",
    "mamba": "mamba",
}

_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu"},
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": HEAD_SIZE,
        "rope_local_base_freq": ROPE_BASES["window"],
        "sliding_window": WINDOW,
        "sliding_window_pattern": 6,
    },
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": False,
        "block_dim": READS * HEAD_SIZE,
        "block_ff_dim": NEURONS,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "conv_L_cache": states.CONVOLUTION_KERNEL,
        "conv_bias": False,
        "norm_eps": NORM_EPSILON,
    },
    "mamba": {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "attention_bias": False,
        "attention_multiplier": HEAD_SIZE**-0.5,
        "embedding_multiplier": 1.0,
        "hidden_act": "silu",
        "logits_scaling": 1.0,
        "mamba_chunk_size": 64,
        "mamba_conv_bias": True,
        "mamba_d_conv": MAMBA_KERNEL,
        "mamba_d_head": states.MAMBA_HEAD_SIZE,
        "mamba_d_state": states.MAMBA_STATE_SIZE,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": states.MAMBA_HEADS,
        "mamba_proj_bias": False,
        "num_experts_per_tok": 0,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "residual_multiplier": 1.0,
        "shared_intermediate_size": NEURONS,
    },
}

_USUAL_NAMES = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "attn_q.weight": "self_attn.q_proj.weight",
    "attn_k.weight": "self_attn.k_proj.weight",
    "attn_v.weight": "self_attn.v_proj.weight",
    "attn_output.weight": "self_attn.o_proj.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "ffn_gate.weight": "mlp.gate_proj.weight",
    "ffn_up.weight": "mlp.up_proj.weight",
    "ffn_down.weight": "mlp.down_proj.weight",
}
_OWN_NAMES = {
    "llama": {},
    "gemma3": {
        "attn_q_norm.weight": "self_attn.q_norm.weight",
        "attn_k_norm.weight": "self_attn.k_norm.weight",
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
    },
    "lfm2": {
        "output_norm.weight": "embedding_norm.weight",
        "attn_norm.weight": "operator_norm.weight",
        "attn_q_norm.weight": "self_attn.q_layernorm.weight",
        "attn_k_norm.weight": "self_attn.k_layernorm.weight",
        "attn_output.weight": "self_attn.out_proj.weight",
        "shortconv.in_proj.weight": "conv.in_proj.weight",
        "shortconv.conv.weight": "conv.conv.weight",
        "shortconv.out_proj.weight": "conv.out_proj.weight",
        "ffn_norm.weight": "ffn_norm.weight",
        "ffn_gate.weight": "feed_forward.w1.weight",
        "ffn_up.weight": "feed_forward.w3.weight",
        "ffn_down.weight": "feed_forward.w2.weight",
    },
    "mamba": {
        "ssm_in.weight": "mamba.in_proj.weight",
        "ssm_conv1d.weight": "mamba.conv1d.weight",
        "ssm_conv1d.bias": "mamba.conv1d.bias",
        "ssm_dt.bias": "mamba.dt_bias",
        "ssm_a": "mamba.A_log",
        "ssm_d": "mamba.D",
        "ssm_norm.weight": "mamba.norm.weight",
        "ssm_out.weight": "mamba.out_proj.weight",
        "ffn_gate.weight": "shared_mlp.input_linear.weight",
        "ffn_up.weight": "shared_mlp.input_linear.weight",
        "ffn_down.weight": "shared_mlp.output_linear.weight",
    },
}


def write_model(folder: Path, family: Family, weights: Tensors, dtype: str) -> None:
    _write_tensors(folder / "model.safetensors", _converted(family, weights), dtype)
    _write_json(folder / "config.json", _config(family) | {"torch_dtype": dtype})
    _write_json(folder / "tokenizer.json", _tokenizer())
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": as_text([vocabulary.EOS]),
        "pad_token": as_text([vocabulary.UNKNOWN]),
        "model_max_length": vocabulary.CONTEXT,
        "chat_template": vocabulary.CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", tokenizer_config)


def write_adapter(folder: Path, family: Family, adapter: int, dtype: str) -> None:
    tensors: Tensors = {}
    for layer, (a, b) in lora_weights(family, adapter).items():
        module = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    _write_tensors(folder / "adapter_model.safetensors", tensors, dtype)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": ["v_proj"],
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "bias": "none",
    }
    _write_json(folder / "adapter_config.json", config)


def _converted(family: Family, weights: Tensors) -> Tensors:
    names = _USUAL_NAMES | _OWN_NAMES[family.name]
    converted: Tensors = {}
    for name, tensor in weights.items():
        prefix = "model."
        if name.startswith("blk."):
            _, layer, name = name.split(".", 2)
            prefix = f"model.layers.{layer}."
        if family.name == "gemma3" and "norm" in name:
            tensor = tensor - 1  # Gemma adds it back.
        elif name in ("shortconv.conv.weight", "ssm_conv1d.weight"):
            tensor = tensor[:, None, :]
        elif name == "ssm_a":
            tensor = np.log(-tensor)
        key = prefix + names[name]
        # Granite keeps the MLP's gate and its other input in one matrix.
        converted[key] = np.concatenate([converted[key], tensor]) if key in converted else tensor
    return converted


def _config(family: Family) -> dict[str, Any]:
    config = _ARCHITECTURES[family.name] | {
        "hidden_size": width_of(family),
        "head_dim": HEAD_SIZE,
        "intermediate_size": NEURONS,
        "num_attention_heads": READS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": len(family.layers),
        "max_position_embeddings": vocabulary.CONTEXT,
        "rope_theta": ROPE_BASES["full"],
        "rms_norm_eps": NORM_EPSILON,
        "tie_word_embeddings": True,
        "vocab_size": vocabulary.SIZE,
        "bos_token_id": vocabulary.BOS,
        "eos_token_id": vocabulary.EOS,
        "pad_token_id": vocabulary.UNKNOWN,
    }
    if not family.has_only_full_attention:
        # Granite has a name of its own for full attention, and older releases take no other.
        types = _LAYER_TYPES | ({"full": "attention"} if family.name == "mamba" else {})
        config["layer_types"] = [types[kind] for kind in family.layers]
    return config


def _tokenizer() -> dict[str, Any]:
    """Byte-pair encoding with no merges, so that each character is a token."""
    ids = {as_text([token]): token for token in range(vocabulary.SIZE)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }


def _write_tensors(file: Path, tensors: Tensors, dtype: str) -> None:
    cast = {name: np.ascontiguousarray(tensor, _DTYPES[dtype]) for name, tensor in tensors.items()}
    file.write_bytes(save(cast, {"format": "pt"}))


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_bytes(json.dumps(content, indent=1).encode() + b"\n")
