"""What a `PagedAttentionCache` is made from, in place of a model: a configuration of its layers."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from kvconform.protocol import Setup

SLIDING = "sliding_attention"
_LAYER_TYPES = {"full": "full_attention", "window": SLIDING}
DTYPE = torch.float16
# Sectors are aligned to 128 bytes, which the key and value of one token fill at this size.
# So the mix of layers alone decides how many blocks a sector holds.
HEAD_DIM = 32


def model_config(setup: Setup) -> Any:
    return PreTrainedConfig(
        num_hidden_layers=len(setup.layers),
        layer_types=[_LAYER_TYPES[layer.kind] for layer in setup.layers],
        sliding_window=max(layer.window for layer in setup.layers) or None,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=HEAD_DIM,
        hidden_size=HEAD_DIM,
        vocab_size=1,
    )
