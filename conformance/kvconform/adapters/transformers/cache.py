"""Makes a `PagedAttentionCache` for the suite's layers. It needs a configuration, and no model."""

from collections import Counter
from math import lcm
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, PreTrainedConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.distributed import DistributedHelper

from kvconform.protocol import Setup

_LAYER_TYPES = {"full": "full_attention", "window": "sliding_attention"}
# Sectors are aligned to 128 bytes, which the key and value of one token fill at this size.
# So the mix of layers alone decides how many blocks a sector holds.
_HEAD_DIM = 32
ROW_BYTES = _HEAD_DIM * torch.float16.itemsize
"""What the key, or the value, of one token takes in one layer."""


def new_cache(setup: Setup) -> Any:
    layer_types = [_LAYER_TYPES[layer.kind] for layer in setup.layers]
    model = PreTrainedConfig(
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        sliding_window=max(layer.window for layer in setup.layers) or None,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=_HEAD_DIM,
        hidden_size=_HEAD_DIM,
        vocab_size=1,
    )
    layer_counts = Counter(layer_types).values()
    sectors = setup.blocks * len(layer_counts)
    batching = ContinuousBatchingConfig(
        page_size=setup.tokens_per_block,
        # Its unit is a page of every layer. A sector holds whole blocks of either kind.
        num_blocks=-(-sectors * lcm(*layer_counts) // len(layer_types)),
        allow_block_sharing=setup.llm_args["kv_cache_config"].get("enable_block_reuse", True),
        # These size only the buffers of a forward pass, which is the suite's to run.
        max_batch_tokens=1,
        max_requests_per_batch=1,
        max_blocks_per_request=0,
        max_memory_percent=0.9,
    )
    return PagedAttentionCache(model, batching, "cpu", DistributedHelper(None, None), torch.float16)
