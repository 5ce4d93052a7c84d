"""The least that vLLM accepts as a text model. The scheduler wants one, and never calls it."""

import torch


class EmptyForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config: object, prefix: str = "") -> None:
        super().__init__()

    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...

    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...
