"""What SGLang leaves to its kernels and its scheduler in a model with Mamba layers.

Its kernels can save a state from the middle of a step. The suite computes only the state at a
step's end, so chunks are cut to end where SGLang wants one, and saving it is a listed copy.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from torch.overrides import TorchFunctionMode

from kvconform.adapters.sglang.release import prefix_len
from kvconform.protocol import Copy


class WithoutPinning(TorchFunctionMode):
    """Turns pinning off. A decode batch with snapshots pins tensors, which needs a GPU."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def chunk_end(request: Any, wanted_end: int, page: int, *, on_pages: bool) -> int:
    """Return where the request's next chunk ends, so that any snapshot falls on that end.

    With `on_pages`, only a prompt's last chunk may end inside a page.
    """
    start, branch = prefix_len(request), request.mamba_branching_seqlen or 0
    end = min(max(wanted_end, start + page), request.seqlen) if on_pages else wanted_end
    if end - start < page:
        return int(end)
    if start < branch < end and (branch - start) % page == 0:
        return int(branch)
    # SGLang wants the state after as many whole pages as the chunk has, counted from its start.
    return int(end - (end - start) % page)


def restored(batch: Any, pool: int) -> list[Copy]:
    """The copies that give each new request the state of its hit, or zeros."""
    cleared = _listed(batch.mamba_clear_indices)
    hits = _listed(batch.mamba_cow_src_indices), _listed(batch.mamba_cow_dst_indices)
    copies = [Copy(None, target, 1, pool) for target in cleared]
    return copies + [Copy(source, target, 1, pool) for source, target in zip(*hits, strict=True)]


def saved(batch: Any, pool: int) -> list[Copy]:
    """The snapshots that the batch asked its kernels for."""
    if batch.mamba_track_mask is None:
        return []
    sources = batch.req_to_token_pool.get_mamba_indices(batch.req_pool_indices)
    columns = map(_listed, (batch.mamba_track_mask, sources, batch.mamba_track_indices))
    rows = zip(*columns, strict=True)
    return [Copy(source, target, 1, pool) for is_tracked, source, target in rows if is_tracked]


def _listed(indices: Any) -> list[int]:
    return [] if indices is None else list(indices.reshape(-1).tolist())


def record_decode_snapshot(batch: Any) -> None:
    """Record a decode batch's snapshot in its request. A prefill batch does so itself.

    The result processor is a frozen dataclass, and this method needs only its `tree_cache`.
    """
    processor = object.__new__(SchedulerBatchResultProcessor)
    object.__setattr__(processor, "tree_cache", batch.tree_cache)
    processor._mamba_prefix_cache_update(batch.reqs[0], batch, None, 0)
