"""Builds the weights of a transformer that computes the canary's function."""

import numpy as np

from kvconform.canary import vocabulary
from kvconform.canary.families import ATTENTION, Family
from kvconform.canary.tables import FIRST_NUMBERS, READS
from kvconform.canary.weights import residual
from kvconform.canary.weights.attention import HEAD_SIZE, attention, values
from kvconform.canary.weights.mlp import OUTPUT, mlp
from kvconform.canary.weights.residual import CONSTANT, LARGE, SMALL, SPARE, Floats, Tensors
from kvconform.canary.weights.states import convolution, mamba

LORA_RANK = 16

_MIXERS = {"full": attention, "window": attention, "convolution": convolution, "mamba": mamba}
_NATS_FOR_A_BIT = 16
"""A token's logit gains this much for each right bit, and loses as much for each wrong one."""


def model_weights(family: Family) -> Tensors:
    width = residual.width_of(family)
    # Gemma multiplies the embedding by this on the way in, and not on the way out.
    scale = np.sqrt(width) if family.name == "gemma3" else 1
    tensors = {
        "token_embd.weight": _embedding(width) / scale,
        "output_norm.weight": _output_norm(width) * scale,
    }
    for layer, kind in enumerate(family.layers):
        block = _MIXERS[kind](family, layer) | mlp(family, layer)
        block["attn_norm.weight"] = block["ffn_norm.weight"] = residual.unit_norm(width)
        if family.name == "gemma3":
            _add_norms_after(block, width)
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    return tensors


def lora_weights(family: Family, adapter: int) -> dict[int, tuple[Floats, Floats]]:
    """By layer, the matrices A and B for the projection of the values.

    An XOR with a constant negates 16 of a number's signs. The matrix A picks those out.
    """
    matrices = {}
    for layer, kind in enumerate(family.layers):
        if kind in ATTENTION:
            change = values(family, layer, adapter) - values(family, layer)
            is_negated = residual.signs(residual.MASKS, adapter) < 0
            channels = residual.channels_of(layer)[is_negated]
            matrices[layer] = np.eye(residual.width_of(family))[channels], change[:, channels]
    return matrices


def _embedding(width: int) -> Floats:
    tokens = np.arange(vocabulary.SIZE)
    words = np.array(vocabulary.WORDS)
    modes = np.array([vocabulary.mode_of(token) for token in range(vocabulary.SIZE)])
    signals = np.zeros((vocabulary.SIZE, width))
    signals[: words[0], residual.IS_START] = 1
    signals[words, residual.IS_WORD] = 1
    signals[tokens, residual.MODE[modes]] = 1
    signals[:, residual.channels_of(0)] = residual.signs(residual.MASKS, FIRST_NUMBERS).T
    signals[:, residual.OUTPUT_BITS] = residual.signs(residual.BIT_MASKS, tokens).T
    signals[words, residual.OUTPUT_MODE[modes[words]]] = 1
    embedding = SMALL * signals
    embedding[:, CONSTANT] = LARGE
    return embedding


def _output_norm(width: int) -> Floats:
    """The weights of the final norm, which lets only the next token's channels reach the logits."""
    rms = residual.root_mean_square(width)
    weights = np.zeros(width)
    weights[residual.OUTPUT_BITS] = _NATS_FOR_A_BIT * rms / (OUTPUT * SMALL)
    weights[residual.OUTPUT_MODE] = weights[residual.OUTPUT_BITS[0]]
    # This brings the best logit near zero, where 16-bit floats are precise.
    weights[CONSTANT] = -_NATS_FOR_A_BIT * len(residual.OUTPUT_BITS) * rms / LARGE**2
    return weights


def _add_norms_after(block: Tensors, width: int) -> None:
    """Gemma norms the outputs of attention and of the MLP. A large constant fixes their scales."""
    block["attn_output.weight"][SPARE, ::HEAD_SIZE] = LARGE / READS
    block["ffn_down.weight"][SPARE, 0] = LARGE  # The first neuron is always 1.
    weights = np.full(width, residual.root_mean_square(width))
    weights[SPARE] = 0
    block["post_attention_norm.weight"] = block["post_ffw_norm.weight"] = weights
