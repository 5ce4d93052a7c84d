"""What a plan has the workers copy and clear, in the order in which TokenSpeed's runtime does."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any

from tokenspeed_scheduler import Cache

from kvconform.adapters.tokenspeed.config import DEVICE, HOST, SNAPSHOTS
from kvconform.protocol import Copy

_DONE = {
    Cache.WriteBackOp: Cache.WriteBackDoneEvent,
    Cache.LoadBackOp: Cache.LoadBackDoneEvent,
    Cache.SnapshotOp: Cache.SnapshotDoneEvent,
    Cache.RestoreOp: Cache.RestoreDoneEvent,
}
_TIERS = {Cache.HostTier.L2.value: HOST, Cache.HostTier.SnapshotPool.value: SNAPSHOTS}


def page_copy(
    size: int, source: int, target: int, pool: int = 0, target_pool: int | None = None
) -> Copy:
    return Copy(source * size, target * size, size, pool, target_pool)


def copies(plan: Any, size: int) -> Iterator[Copy]:
    for kind, pool in (Cache.WriteBackOp, HOST), (Cache.SnapshotOp, SNAPSHOTS):
        for batch in _batches(plan, kind):
            for source, target in _rows(batch.src_pages, batch.dst_pages):
                yield page_copy(size, source, target, DEVICE, pool)
    for source, target in _reads_first(list(chain(*plan.pages_to_copy.values()))):
        yield page_copy(size, source, target)
    for page in chain(*plan.pages_to_zero.values()):
        yield Copy(None, page * size, size)
    for batch in _batches(plan, Cache.LoadBackOp):
        for source, target in _rows(batch.src_pages, batch.dst_pages):
            yield page_copy(size, source, target, HOST, DEVICE)
    for batch in _batches(plan, Cache.RestoreOp):
        for source, target, tier in _rows(batch.src_pages, batch.dst_pages, batch.source_tiers):
            yield page_copy(size, source, target, _TIERS[tier], DEVICE)


def swapped_out(plan: Any) -> list[str]:
    return [name for batch in _batches(plan, Cache.SnapshotOp) for name in batch.request_ids]


def acknowledgements(plan: Any) -> Iterator[Any]:
    for batch in plan.cache:
        for op_id in batch.op_ids:
            event = _DONE[type(batch)]()
            event.op_id = op_id
            yield event


def _reads_first(pairs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Order copies so that each page is read before it is overwritten.

    One plan may evict a copy's source, and make it the target of a copy in another group.
    """
    readers = {pair: [other for other in pairs if other[0] == pair[1]] for pair in pairs}
    return iter(TopologicalSorter(readers).static_order())


def _batches(plan: Any, kind: type) -> list[Any]:
    return [batch for batch in plan.cache if type(batch) is kind]


def _rows(*columns: list[list[int]]) -> Iterator[tuple[int, ...]]:
    """Each column has a list for each of a batch's operations."""
    return zip(*(chain(*column) for column in columns), strict=True)
