"""The canary's architectures, and which positions each of their layers reads."""

from dataclasses import dataclass
from typing import Literal

from kvconform.canary.tables import READS
from kvconform.canary.vocabulary import CONTEXT, SWEEP_STRIDES, TEXT_MODE

Kind = Literal["full", "window", "convolution", "mamba"]
ATTENTION: tuple[Kind, ...] = ("full", "window")

WINDOW = 32
MAMBA_KERNEL = 4
REGISTER_BITS = 4
"""A Mamba layer's state is 16 registers. This many bits of a token name the one that it sets."""

_LAYERS_TO_COVER_THE_CONTEXT = 4
"""After this many layers of full attention, an entry depends on every token before it."""


@dataclass(frozen=True)
class Family:
    name: str
    layers: tuple[Kind, ...]

    @property
    def has_only_full_attention(self) -> bool:
        return set(self.layers) == {"full"}

    def distances(self, layer: int, mode: int) -> list[int]:
        """How far back each read looks, in any layer but Mamba."""
        kind = self.layers[layer]
        if kind == "convolution":
            return [1, 2]
        if kind == "window":
            return list(range(1, WINDOW, 2))
        if mode == TEXT_MODE:
            # With itself and 16 reads, each layer makes a number depend on 17 times as many tokens.
            stride = (1 + READS) ** (layer % _LAYERS_TO_COVER_THE_CONTEXT)
            return [min((1 + read) * stride, CONTEXT) for read in range(READS)]
        return [min(1 + read * SWEEP_STRIDES[mode], CONTEXT) for read in range(READS)]


FAMILIES = {
    family.name: family
    for family in (
        Family("llama", ("full",) * 5),
        # Some servers take it for granted that every sixth layer of a Gemma 3 has full attention.
        Family("gemma3", ("window",) * 5 + ("full",)),
        Family("lfm2", ("convolution", "convolution", "full")),
        Family("mamba", ("mamba", "mamba", "full")),
    )
}


def sweep_mode(length: int) -> int:
    """The mode with the shortest reply that reads all of a prompt of this length."""
    reaching = (mode for mode, stride in SWEEP_STRIDES.items() if length <= (READS - 1) * stride)
    return next(reaching, max(SWEEP_STRIDES))
