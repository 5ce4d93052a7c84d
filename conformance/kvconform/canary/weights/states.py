"""The layers that keep a state: LFM2's short convolution, and Mamba 2.

A state begins as zeros, which have to mean the value 0. All signs of that value are 1, so a state
holds how far each sign is below 1.
"""

import numpy as np

from kvconform.canary.families import MAMBA_KERNEL, REGISTER_BITS, Family
from kvconform.canary.tables import NUMBERS, READS, kv_head_of
from kvconform.canary.vocabulary import TEXT_MODE
from kvconform.canary.weights import residual
from kvconform.canary.weights.residual import CONSTANT, Floats, Tensors

CONVOLUTION_KERNEL = 3

MAMBA_HEADS = 2 * READS
"""Every other head is a register. Those in between give the gated norm a large constant."""
MAMBA_HEAD_SIZE = 64
MAMBA_STATE_SIZE = 16
MAMBA_WIDTH = MAMBA_HEADS * MAMBA_HEAD_SIZE

_OPEN = 8.0
"""A value so large that SiLU leaves it almost unchanged."""
_STEP = 16.0
"""The time step of a register that is set. It forgets all but e**-16 of what it held."""
_B_AND_C = 0.25


def convolution(family: Family, layer: int) -> Tensors:
    width = residual.width_of(family)
    gates = np.zeros((2 * width, width))
    gates[:, CONSTANT] = 1
    inputs = np.zeros((width, width))
    taps = np.zeros((width, CONVOLUTION_KERNEL))
    outputs = np.zeros((width, width))
    for read, distance in enumerate(family.distances(layer, TEXT_MODE)):
        channels = slice(read * NUMBERS, (read + 1) * NUMBERS)
        inputs[channels] = _below_one(width, layer, read)
        taps[channels, -1 - distance] = 1
        outputs[:, channels] = -residual.output_projection(width, layer, read)
    return {
        "shortconv.in_proj.weight": np.concatenate([gates, inputs]),
        "shortconv.conv.weight": taps,
        "shortconv.out_proj.weight": outputs,
    }


def mamba(family: Family, layer: int) -> Tensors:
    width = residual.width_of(family)
    heads = (MAMBA_HEADS, MAMBA_HEAD_SIZE)
    gates = np.zeros((MAMBA_WIDTH, width))
    gates[:, CONSTANT] = _OPEN
    inputs = np.zeros((*heads, width))
    taps = np.zeros((*heads, MAMBA_KERNEL))
    time_steps = np.zeros((MAMBA_HEADS, width))
    time_steps[:, CONSTANT] = -(REGISTER_BITS - 1) * _STEP
    outputs = np.zeros((width, *heads))
    address = residual.OUTPUT_BITS[REGISTER_BITS * layer :][:REGISTER_BITS]
    for read in range(READS):
        head = 2 * read
        inputs[head, :NUMBERS] = _below_one(width, layer, read) * _OPEN / 2
        taps[head, :, -1 - read % MAMBA_KERNEL] = 1
        # With the constant, this is `_STEP` if all four bits match, and at most `-_STEP` if not.
        time_steps[head, address] = _STEP * residual.signs(residual.BIT_MASKS[:REGISTER_BITS], read)
        outputs[:, head, :NUMBERS] = (-1) ** read * residual.output_projection(width, layer, read)

    is_constant = np.arange(MAMBA_HEADS) % 2.0
    constants = np.repeat(is_constant, MAMBA_HEAD_SIZE) * residual.LARGE
    b_and_c = np.zeros((2, MAMBA_STATE_SIZE))
    b_and_c[:, 0] = _B_AND_C
    projection = [gates, inputs.reshape(-1, width), np.zeros((b_and_c.size, width)), time_steps]
    all_taps = [taps.reshape(-1, MAMBA_KERNEL), np.zeros((b_and_c.size, MAMBA_KERNEL))]
    held_for_two = _STEP * _silu(_OPEN) * _silu(_B_AND_C) ** 2
    norm = round(2 * np.sqrt(np.mean(constants**2)) / held_for_two)
    return {
        "ssm_in.weight": np.concatenate(projection),
        "ssm_conv1d.weight": np.concatenate(all_taps),
        "ssm_conv1d.bias": np.concatenate([constants, b_and_c.ravel()]),
        "ssm_dt.bias": np.zeros(MAMBA_HEADS),
        "ssm_a": -np.ones(MAMBA_HEADS),
        "ssm_d": is_constant,
        "ssm_norm.weight": np.full(MAMBA_WIDTH, float(norm)),
        "ssm_out.weight": outputs.reshape(width, -1),
    }


def _below_one(width: int, layer: int, read: int) -> Floats:
    """From the normed residual to 0 for each sign of the value that is 1, and to 2 for a -1."""
    value = residual.value_projection(width, layer, kv_head_of(layer, read))
    below: Floats = value[0] - value
    return below


def _silu(x: float) -> float:
    return float(x / (1 + np.exp(-x)))
