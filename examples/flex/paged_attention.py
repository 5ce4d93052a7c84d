"""Runs torch's FlexAttention on kvref's pages in place, without gathering keys or values."""

from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

QUERY_BLOCK = 128
MOST_ELEMENTS = 2**31
"""The prefill kernel computes offsets in 32 bits. Beyond them it reads other memory, silently."""


def attend(
    query: torch.Tensor,
    kv: torch.Tensor,
    table: torch.Tensor,
    starts: torch.Tensor,
    kernel: Callable[..., torch.Tensor] = flex_attention,
) -> torch.Tensor:
    """Causal attention of `query`, as `[request, head, token, head_dim]`, over a layer's `kv`.

    `table` is the step's block table, and `starts` has each request's first position in the step.
    """
    _check_is_addressable(kv)
    pages, _, size, heads, head_dim = kv.shape
    # A page holds all layers, so one layer's blocks lie at a fixed distance in one long sequence.
    stride = kv.stride(0) // kv.stride(1)
    blocks = (pages - 1) * stride + 1
    shape = (1, heads, blocks * size, head_dim)
    strides = (0, head_dim, heads * head_dim, 1)
    key, value = (kv[:, plane].as_strided(shape, strides) for plane in (0, 1))

    requests, _, tokens, _ = query.shape
    counts = (starts + tokens + size - 1) // size
    logical = torch.arange(table.shape[1], device=table.device).expand_as(table)
    # The inverse of the table. Its padding goes to a spare column, and no token reads `blocks`.
    physical = torch.where(logical < counts[:, None], table.long() * stride, blocks)
    logical_of = logical.new_full((requests, blocks + 1), blocks).scatter(1, physical, logical)

    def is_read(
        request: torch.Tensor, head: torch.Tensor, token: torch.Tensor, slot: torch.Tensor
    ) -> torch.Tensor:
        return logical_of[request, slot // size] * size + slot % size <= starts[request] + token

    rows = -(-tokens // QUERY_BLOCK)
    listed = torch.nn.functional.pad(table * stride, (0, blocks - table.shape[1]))
    mask = BlockMask.from_kv_blocks(
        counts.int()[:, None, None].repeat(1, 1, rows),
        listed[:, None, None].repeat(1, 1, rows, 1),
        BLOCK_SIZE=(QUERY_BLOCK, size),
        mask_mod=is_read,
        seq_lengths=(tokens, blocks * size),
    )
    options = {"BLOCK_N": size}
    return kernel(query, key, value, block_mask=mask, enable_gqa=True, kernel_options=options)


def _check_is_addressable(kv: torch.Tensor) -> None:
    pages, _, size, heads, head_dim = kv.shape
    if not kv[0].is_contiguous() or kv.stride(0) % (size * heads * head_dim):
        raise ValueError("this example needs kv_layout='NHD', and layers of one size")
    # The view of one layer spans the pages of all, so the limit is on the whole pool.
    if pages * kv.stride(0) > MOST_ELEMENTS:
        most = MOST_ELEMENTS * kv.element_size()
        raise ValueError(
            f"FlexAttention cannot address a pool of {pages * kv.stride(0):,} elements. "
            f"Set kv_cache_config.max_gpu_total_bytes to at most {most}."
        )
