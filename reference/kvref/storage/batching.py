"""Turns the pools' many small copies into a few large ones with the same effect."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvref.group import Group
from kvref.pages import Copy, Pages


class Batch(NamedTuple):
    """Independent copies from one tier to another. Rows are counted within each tier."""

    group: int
    source_tier: int
    target_tier: int
    sources: Pages
    targets: Pages


def batches(copies: Iterable[Copy], groups: Sequence[Group]) -> Iterator[Batch]:
    """A copy joins the first wave after all that write its blocks, or read what it writes."""
    waves: dict[tuple[int, int], list[Copy]] = defaultdict(list)
    readable_from: dict[tuple[int, int], int] = defaultdict(int)
    writable_from: dict[tuple[int, int], int] = defaultdict(int)
    for copy in copies:
        read = [(copy.group, physical) for physical in copy.sources.tolist()]
        written = [(copy.group, physical) for physical in copy.targets.tolist()]
        wave = max(*(readable_from[f] for f in read), *(writable_from[f] for f in written))
        for physical in read + written:
            writable_from[physical] = max(writable_from[physical], wave + 1)
        readable_from.update(dict.fromkeys(written, wave + 1))
        waves[wave, copy.group].append(copy)
    for (_, group), members in sorted(waves.items()):
        starts = np.array([tier.physical.start for tier in groups[group].pool.tiers], np.int32)
        blocks_by_side = np.concatenate([(c.sources, c.targets) for c in members], axis=1)
        tiers = starts.searchsorted(blocks_by_side, side="right") - 1
        rows = blocks_by_side - starts[tiers]
        for source, target in sorted(set(zip(*tiers.tolist(), strict=True))):
            chosen = (tiers[0] == source) & (tiers[1] == target)
            yield Batch(group, source, target, rows[0, chosen], rows[1, chosen])


def runs(rows: Pages) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive rows: where it lies in the list, and where in its tier."""
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    for start, stop in pairwise(edges):
        yield slice(start, stop), slice(int(rows[start]), int(rows[start]) + stop - start)
