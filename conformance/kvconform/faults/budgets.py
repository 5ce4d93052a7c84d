"""Managers that turn a budget in bytes into the wrong number of pages."""

from dataclasses import replace

from kvconform.adapters.kvref.ranks import RankSetup
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Layer, Setup

_ALL_PAGES = "all_pages_of_a_budget_can_be_used[shape={},block=4,pages={}]"


class Miscounting(Hooked):
    """Divides its budget by another size than that of a block."""

    def __init__(self, setup: Setup) -> None:
        assumed = self.assumed_block_bytes(setup)
        budgets = [budget // assumed * setup.block_bytes for budget in setup.rank_bytes]
        super().__init__(replace(setup, rank_bytes=budgets))

    def assumed_block_bytes(self, setup: Setup) -> int:
        raise NotImplementedError


def _block_bytes(setup: Setup, layers: list[Layer]) -> int:
    return replace(setup, layers=layers).block_bytes


@fault("each-window-gets-the-budget", "BYTE-1", _ALL_PAGES.format("gemma", 12), "TensorRT-LLM#5844")
class EachWindowGetsTheBudget(Miscounting):
    """The pool for each size of window is sized as if it had the memory to itself."""

    def assumed_block_bytes(self, setup: Setup) -> int:
        windows = {layer.window for layer in setup.layers}
        by_window = ([x for x in setup.layers if x.window == window] for window in windows)
        return max(_block_bytes(setup, layers) for layers in by_window)


@fault(
    "draft-cache-is-left-out-of-the-budget",
    "BYTE-1",
    _ALL_PAGES.format("eagle", 12),
    "llama.cpp#11200",
)
class DraftCacheIsLeftOutOfTheBudget(Miscounting):
    """The draft model's cache takes memory that the settings for the cache do not account for."""

    def assumed_block_bytes(self, setup: Setup) -> int:
        return _block_bytes(setup, [layer for layer in setup.layers if not layer.is_draft])


@fault("every-layer-counts-as-the-widest", "BYTE-2", _ALL_PAGES.format("deepseek-v4", 100))
class EveryLayerCountsAsTheWidest(Miscounting):
    """The bytes of a block are taken for those of the widest layer, times the number of layers."""

    def assumed_block_bytes(self, setup: Setup) -> int:
        return len(setup.layers) * max(_block_bytes(setup, [layer]) for layer in setup.layers)


@fault("layers-are-padded-to-the-widest", "BYTE-3", _ALL_PAGES.format("unequal-heads", 12))
class LayersArePaddedToTheWidest(Hooked):
    """Every layer gets as many heads as the one that has most."""

    def __init__(self, setup: Setup) -> None:
        heads = max(layer.heads for layer in setup.layers)
        super().__init__(replace(setup, layers=[replace(x, heads=heads) for x in setup.layers]))


@fault(
    "each-rank-keeps-its-own-quota",
    "BYTE-4",
    "ranks_with_unequal_memory_evict_alike[shape=llama,budget=first-has-more]",
    "TensorRT-LLM#13104",
)
class EachRankKeepsItsOwnQuota(Hooked):
    """Each rank sizes its pools by its own memory, and does not ask for the least of all ranks."""

    def __init__(self, setup: Setup) -> None:
        if isinstance(setup, RankSetup) and setup.rank_bytes:
            setup = replace(setup, allgather=lambda own: [own] * len(setup.rank_bytes))
        super().__init__(setup)
