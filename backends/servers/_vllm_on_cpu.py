"""`vllm ARGS` from the ordinary wheel, on a CPU. Torch stands in for the compiled CPU kernels.

The frontend, the scheduler, the runner and its block tables are vLLM's own.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm import _custom_ops
from vllm.entrypoints.cli.main import main
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


def map_slots(starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, size: int) -> None:
    counts = torch.diff(starts).long()
    requests = torch.arange(len(counts)).repeat_interleave(counts)
    positions = positions[: len(requests)]
    slots[: len(requests)] = tables[requests, positions // size].long() * size + positions % size


def write(
    keys: Tensor,
    values: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """A cache has the axes page, head, offset and channel. A negative slot is padding."""
    size = key_cache.shape[2]
    rows = torch.nonzero(slots >= 0).flatten()
    pages, offsets = slots[rows] // size, slots[rows] % size
    key_cache[pages, :, offsets] = keys[rows]
    value_cache[pages, :, offsets] = values[rows]


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    sliding_window: int,
    block_table: Tensor,
    **_: Any,
) -> None:
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for table, length, start, stop in zip(
        block_table, seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        window = sliding_window if sliding_window > 0 else length
        computed = torch.arange(length - (stop - start), length)
        read = torch.arange(max(0, length - (stop - start) + 1 - window), length)
        pages, offsets = table[read // size].long(), read % size
        distances = computed[:, None] - read
        inputs = query[start:stop], key_cache[pages, :, offsets], value_cache[pages, :, offsets]
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in inputs)
        visible = (distances >= 0) & (distances < window)
        result = scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:stop] = result[0].transpose(0, 1)


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    return torch.multinomial(logits.softmax(-1), 1).flatten()


def replace_kernels() -> None:
    torch.compiler.set_stance("force_eager")  # Or the first request waits for a C++ compiler.
    compiled: Any = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None
    compiled.compute_slot_mapping_kernel_impl = map_slots
    compiled.greedy_argmax = lambda logits: logits.argmax(-1)
    compiled.fused_gumbel_argmax = sample
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = write
    _custom_ops.cpu_attention_with_kv_cache = attend
    any_size = staticmethod(lambda *_, **__: [MultipleOf(1)])
    CPUAttentionBackend.get_supported_kernel_block_sizes = any_size
    if any("OffloadingConnector" in argument for argument in sys.argv):
        from kvconform.adapters.vllm.device import under_offloading

        under_offloading()


# vLLM's own processes import this file too, and need the same kernels.
replace_kernels()
if __name__ == "__main__":
    main()
