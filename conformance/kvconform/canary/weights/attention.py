"""Attention in which each head reads exactly one entry, at a distance that RoPE picks out."""

import numpy as np

from kvconform.canary.families import Family
from kvconform.canary.tables import KV_HEADS, NUMBERS, READS, kv_head_of
from kvconform.canary.vocabulary import MODES
from kvconform.canary.weights import residual
from kvconform.canary.weights.residual import Floats, Tensors

HEAD_SIZE = 64
ROPE_BASES = {"full": 1e6, "window": 1e4}

_PAIRS = HEAD_SIZE // 2
_FAST_PAIRS = 9
_SLOWEST_PAIR = _PAIRS - 1
_WORD_SCORE = 360.0
"""The attention score of the word at the wanted distance. No other word scores over 328."""
_START_SCORE = 344.0
"""The first token's score at any distance. It wins if a head looks beyond the prompt's start."""
_START_KEY = np.sqrt(_FAST_PAIRS)
"""The length of the first token's key. It equals a word's, so a norm on keys is a fixed scale."""


def attention(family: Family, layer: int) -> Tensors:
    width = residual.width_of(family)
    queries = np.zeros((READS, HEAD_SIZE, width))
    outputs = np.zeros((width, READS, HEAD_SIZE))
    for read in range(READS):
        head = _query_head(layer, read)
        queries[head] = _query(family, layer, read)
        # Heads that all read the first token would add up its rounding error. Negating an even
        # count of them cancels that, and leaves the product of the signs as it is.
        outputs[:, head, :NUMBERS] = (-1) ** head * residual.output_projection(width, layer, read)
    keys = np.zeros((KV_HEADS, HEAD_SIZE, width))
    keys[:, :_FAST_PAIRS, residual.IS_WORD] = 1
    keys[:, _SLOWEST_PAIR, residual.IS_START] = _START_KEY

    tensors = {
        "attn_q.weight": queries.reshape(-1, width),
        "attn_k.weight": keys.reshape(-1, width),
        "attn_v.weight": values(family, layer),
        "attn_output.weight": outputs.reshape(width, -1),
    }
    if family.name in ("gemma3", "lfm2"):
        query = queries[0, :, residual.CONSTANT] + queries[0, :, residual.MODE[0]]
        tensors["attn_q_norm.weight"] = _norm_that_keeps(query)
        tensors["attn_k_norm.weight"] = _norm_that_keeps(keys[0, :, residual.IS_WORD])
    return tensors


def values(family: Family, layer: int, adapter: int = 0) -> Floats:
    width = residual.width_of(family)
    matrix = np.zeros((KV_HEADS, HEAD_SIZE, width))
    for head in range(KV_HEADS):
        matrix[head, :NUMBERS] = residual.value_projection(width, layer, head, adapter)
    return matrix.reshape(-1, width)


def _query_head(layer: int, read: int) -> int:
    """Query heads that share a KV head are neighbours."""
    return kv_head_of(layer, read) * (READS // KV_HEADS) + read // KV_HEADS


def _query(family: Family, layer: int, read: int) -> Floats:
    """One head's query weights: a word's key, rotated back by RoPE's angle for the distance."""
    speeds = ROPE_BASES[family.layers[layer]] ** (-np.arange(_FAST_PAIRS) / _PAIRS)
    query = np.zeros((2, _PAIRS, residual.width_of(family)))
    for mode in MODES:
        angles = -speeds * family.distances(layer, mode)[read]
        phases = np.array([np.cos(angles), np.sin(angles)])
        query[:, :_FAST_PAIRS, residual.MODE[mode]] = phases * _WORD_SCORE / _FAST_PAIRS
    query[0, _SLOWEST_PAIR, residual.CONSTANT] = _START_SCORE / _START_KEY
    # Whole numbers are the same on every machine, whatever its last bit of a cosine is.
    scaled: Floats = np.round(query.reshape(HEAD_SIZE, -1) * np.sqrt(HEAD_SIZE))
    return scaled


def _norm_that_keeps(vector: Floats) -> Floats:
    """The weights of an RMSNorm that leaves this vector unchanged."""
    return np.full(HEAD_SIZE, np.sqrt(np.mean(vector**2)))
