"""Turns the pools' many small copies into a few large ones with the same effect."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvref.group import Group
from kvref.pages import Copy, Pages


class Batch(NamedTuple):
    """Copies from one tier to another that do not depend on each other, and so can run at once.

    `sources` and `targets` are *rows*: physical blocks, counted from the start of their tier.
    """

    group: int
    source_tier: int
    target_tier: int
    sources: Pages
    targets: Pages


def batches(copies: Iterable[Copy], groups: Sequence[Group]) -> Iterator[Batch]:
    """Yield batches that, run in order, have the same effect as the copies run in order.

    The copies are first sorted into numbered waves. Each joins the first wave after every earlier
    copy that writes a block that it reads, or that reads or writes a block that it writes. Each
    wave is then split by group, and by source and target tier.
    """
    # The copies of each `(wave, group)`.
    waves: dict[tuple[int, int], list[Copy]] = defaultdict(list)
    # For each `(group, physical block)`, the first wave that may read it, and that may write it.
    readable_from: dict[tuple[int, int], int] = defaultdict(int)
    writable_from: dict[tuple[int, int], int] = defaultdict(int)
    for copy in copies:
        read = [(copy.group, physical) for physical in copy.sources.tolist()]
        written = [(copy.group, physical) for physical in copy.targets.tolist()]
        earliest_waves = [readable_from[block] for block in read]
        earliest_waves += [writable_from[block] for block in written]
        wave = max(earliest_waves)
        for block in read + written:
            writable_from[block] = max(writable_from[block], wave + 1)
        readable_from.update(dict.fromkeys(written, wave + 1))
        waves[wave, copy.group].append(copy)

    for (_, group), members in sorted(waves.items()):
        pool = groups[group].pool
        tier_starts = np.array([tier.physical.start for tier in pool.tiers], np.int32)
        # In these three arrays, index 0 has the sources and index 1 the targets.
        blocks = np.concatenate([(copy.sources, copy.targets) for copy in members], axis=1)
        tiers = tier_starts.searchsorted(blocks, side="right") - 1
        rows = blocks - tier_starts[tiers]
        tier_pairs = set(zip(tiers[0].tolist(), tiers[1].tolist(), strict=True))
        for source_tier, target_tier in sorted(tier_pairs):
            chosen = (tiers[0] == source_tier) & (tiers[1] == target_tier)
            yield Batch(group, source_tier, target_tier, rows[0, chosen], rows[1, chosen])


def runs(rows: Pages) -> Iterator[tuple[slice, slice]]:
    """Yield two slices for each run of consecutive rows: its place in `rows`, and in its tier."""
    later_starts = np.flatnonzero(np.diff(rows) != 1) + 1
    edges = [0, *later_starts.tolist(), len(rows)]
    for start, stop in pairwise(edges):
        first_row = int(rows[start])
        yield slice(start, stop), slice(first_row, first_row + stop - start)
