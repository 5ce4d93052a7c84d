"""All that differs between SGLang's releases, detected from what the installed one has.

Each function tries the newest interface first, and raises on a release that has none of them.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

from kvconform.adapters import has_parameter

try:
    import_module("sglang.srt.configs")
except ValueError as error:
    # Older releases register a speech model's config under a name that transformers has taken.
    if "qwen3_asr" not in str(error):
        raise
    sys.modules["sglang.srt.configs.qwen3_asr"] = MagicMock()

from sglang.srt import server_args
from sglang.srt.environ import envs
from sglang.srt.managers import schedule_batch
from sglang.srt.mem_cache import cache_init_params, common, memory_pool, registry, swa_memory_pool
from sglang.srt.mem_cache.allocator import paged


def _module(name: str, otherwise: Any = None) -> Any:
    return import_module(name) if find_spec(name) else otherwise


def _keyword(function: Callable[..., Any], new: str, old: str) -> str:
    return new if has_parameter(function, new) else old


def _if_taken(function: Callable[..., Any], **options: bool) -> dict[str, bool]:
    return {name: value for name, value in options.items() if has_parameter(function, name)}


request_types = _module("sglang.srt.managers.req_types", schedule_batch)
"""The module that has media items and the reasons for finishing."""
_context = _module("sglang.srt.runtime_context")
_CORE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"

CORES = ("rust", "python") if hasattr(envs, _CORE) else ("python",)
DEFAULT_CORE: str = getattr(envs, _CORE).default if hasattr(envs, _CORE) else "python"
_HAS_CHECKPOINTS = hasattr(common, "checkpoint_kv_cache")
CAN_BE_TIMED = _HAS_CHECKPOINTS
RUNS_HICACHE = _HAS_CHECKPOINTS
_HAS_RETIRER = find_spec("sglang.srt.managers.scheduler_components.request_retirer")
DRIVERS = ("scheduler", "batches") if _HAS_RETIRER else ("batches",)
"""The drivers that this release can use, the default first. `scheduler` is written for 1.0.1."""
SALT = _keyword(schedule_batch.Req, "cache_salt", "extra_key")
ROW_WIDTH = _keyword(memory_pool.HybridReqToTokenPool, "row_width", "max_context_len")
BATCH_OPTIONS = _if_taken(schedule_batch.ScheduleBatch.init_new, enable_overlap=False)
WINDOW_POOL_OPTIONS = _if_taken(swa_memory_pool.SWAKVPool, enable_kvcache_transpose=False)
MEDIA_OPTIONS = _if_taken(cache_init_params.CacheInitParams, enable_media_prefix=True)
_CHECKPOINT = _keyword(common.release_kv_cache, "checkpoint", "is_insert")


def publish(*, mamba_strategy: str, mamba_chunk: int, **fields: Any) -> None:
    """Set the global server arguments, for a single rank."""
    if _context is None:
        args = server_args.ServerArgs("dummy", mamba_scheduler_strategy=mamba_strategy, **fields)
        args._mamba_cache_chunk_size = mamba_chunk
        server_args.set_global_server_args_for_scheduler(args)
        return
    _context.get_context().override_server_args(
        mamba_radix_cache_strategy=mamba_strategy, _mamba_cache_chunk_size=mamba_chunk, **fields
    ).install()
    if hasattr(parallel := _context.get_parallel(), "override_permanently"):
        ranks = ("tp_rank", "pp_rank", "attn_tp_rank", "attn_cp_rank", "attn_dcp_rank")
        parallel.override_permanently(**dict.fromkeys(ranks, 0))


def published() -> Any:
    return _context.get_server_args() if _context else server_args.get_global_server_args()


def keeps_prompt_states() -> bool:
    """Whether SGLang caches the state at a prompt's end.

    Below checkpoint level 3, it keeps states only at forks and at requests' ends.
    """
    return getattr(published(), "hybrid_cache_checkpoints_level", 3) >= 3


def new_cache(context: Any, core: str) -> Any:
    if context.params.disable and (chunks := _module("sglang.srt.mem_cache.chunk_cache")):
        # Such a release has no tree when reuse is off.
        kind = chunks.SWAChunkCache if context.is_hybrid_swa else chunks.ChunkCache
        return kind(context.params)
    rows, allocator = context.params.req_to_token_pool, context.params.token_to_kv_pool_allocator
    if hasattr(allocator, "state"):
        # What its `KVCacheConfigurator` and `build_kv_cache` do before they make the tree.
        allocator.state = rows.state
        storage = common.kv_storage_of(rows, allocator)
        storage.bind_window_retention(context.params.sliding_window_size, None)
    with getattr(envs, _CORE).override(core) if hasattr(envs, _CORE) else nullcontext():
        if hasattr(registry, "create_unified_radix_cache"):
            return registry.create_unified_radix_cache(context)
        return registry._create_unified_radix_cache(context, context.server_args, context.params)


def has_tree(cache: Any) -> bool:
    return hasattr(cache, "tree_components")


def core_of(cache: Any) -> str:
    return "rust" if "rust" in type(getattr(cache, "tree_core", cache)).__module__ else "python"


def identify(item: Any, digest: bytes, count: int) -> list[int]:
    """Give a media item its SHA-256. Returns the ids that take the place of its placeholders."""
    if hasattr(item, "set_identity"):
        item.set_identity(digest)
        return list(item.padding_sequence(count))
    item.hash = int.from_bytes(digest[:8], "big")
    item.set_pad_value()
    return [item.pad_value] * count


def attach_media(request: Any, items: list[Any]) -> None:
    """Attach media to a request, and let the tree key them if it can, as it does for Qwen2.5-VL."""
    inputs = request_types.MultimodalInputs(mm_items=items)
    if MEDIA_OPTIONS:
        request.media_prefix_enabled = inputs.causal_media_prefix = True
    request.extend_image_inputs(inputs)


def evictable_window_slots(cache: Any) -> int:
    if hasattr(cache, "window_evictable_size"):
        return int(cache.window_evictable_size(swa_memory_pool.SWAKVPool.WINDOW_SUB_POOL))
    return int(cache.swa_evictable_size())


def held(request: Any) -> Any:
    """Return the object that has the request's row, lengths and states: `kv`, or the request."""
    return getattr(request, "kv", request)


def prefix_len(request: Any) -> int:
    if hasattr(request, "prefix_len"):
        return int(request.prefix_len)
    return len(request.prefix_indices)


def set_chunk(request: Any, span: range) -> None:
    if hasattr(request, "extend_end"):
        request.extend_end = span.stop
    elif hasattr(request, "set_extend_range"):
        request.set_extend_range(span.start, span.stop)
    else:
        request.set_extend_input_len(len(span))
        request.fill_len = span.stop


def lock(request: Any, cache: Any) -> None:
    if hasattr(cache, "lock"):
        request.lock = cache.lock(request.last_node)
        return
    request.lock = cache.inc_lock_ref(request.last_node).to_dec_params()
    if hasattr(request, "lock_receipt"):
        request.lock_receipt = request.lock
    else:
        request.swa_uuid_for_lock = request.lock.swa_uuid_for_lock


def unlock(request: Any, cache: Any) -> None:
    if hasattr(cache, "unlock"):
        cache.unlock(request.lock)
    else:
        cache.dec_lock_ref(request.last_node, request.lock)
    request.lock = None


def checkpoint(request: Any, cache: Any) -> None:
    if _HAS_CHECKPOINTS:
        common.checkpoint_kv_cache(request, cache)
    else:
        is_chunk = held(request).kv_committed_len < len(request.origin_input_ids)
        common.maybe_cache_unfinished_req(request, cache, chunked=is_chunk)


def free(request: Any, cache: Any, *, keep: bool) -> None:
    """Free the request's KV. With `keep`, first insert what can be cached into the tree."""
    common.release_kv_cache(request, cache, **{_CHECKPOINT: keep})


class _Kernel:
    """Wraps a function so that it can be launched like a Triton kernel: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._function


def _alloc_extend(starts: Any, stops: Any, last: Any, pages: Any, out: Any, *sizes: int) -> None:
    paged.alloc_extend_naive(starts, stops, last, pages, out, sizes[-1], "cpu")


# Older releases launch Triton kernels even on a CPU. Their own torch code takes the kernels' place.
if not hasattr(paged, "alloc_decode_naive"):
    paged.alloc_extend_kernel = _Kernel(_alloc_extend)
    paged.alloc_decode_kernel = _Kernel(lambda stops, *rest: _alloc_extend(stops - 1, stops, *rest))
