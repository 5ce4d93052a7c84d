"""The least that vLLM accepts as a text model. The scheduler wants one, and never calls it."""

import torch

from kvconform.protocol import Setup

HEADS, HEAD_SIZE = 4, 8


def layer_name(index: int) -> str:
    return f"model.layers.{index}.self_attn.attn"


def max_model_len(setup: Setup) -> int:
    """One more than `max_seq_len`: vLLM also counts the last sampled token, which has no KV."""
    return int(setup.llm_args["max_seq_len"]) + 1


def dtype_of(setup: Setup) -> torch.dtype:
    is_bfloat = setup.llm_args["kv_cache_config"].get("dtype") == "bfloat16"
    return torch.bfloat16 if is_bfloat else torch.float16


class EmptyForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config: object, prefix: str = "") -> None:
        super().__init__()

    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...

    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...
