"""The models under test. Each is built twice: one to be served, and one left as it comes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from runner import Reply, Runner
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3TextConfig,
    PreTrainedModel,
    Qwen3_5TextConfig,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the served model and its pages are. The stock model stays on the CPU."""
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
    # With the default of 0.02 the logits are so small that a wrong page would barely move them.
    "initializer_range": 0.2,
}


def smollm() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def sliding_window() -> PreTrainedModel:
    torch.manual_seed(0)
    types = ["sliding_attention", "full_attention"] * 2
    # Not a multiple of the block size, so that the window's edge falls inside pages.
    config = Gemma3TextConfig(**TINY, layer_types=types, sliding_window=13)
    return AutoModelForCausalLM.from_config(config)


def recurrent_hybrid() -> PreTrainedModel:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        **TINY,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # As initialised, the state decays within a token or two, and any snapshot would do.
            torch.nn.init.constant_(parameter, -4.0)
    return model


BUILDERS: dict[str, Callable[[], PreTrainedModel]] = {
    build.__name__: build for build in (smollm, sliding_window, recurrent_hybrid)
}


@dataclass(frozen=True)
class Subject:
    name: str
    runner: Runner
    stock: PreTrainedModel
    text: list[int]
    """Tokens to make messages of."""

    @torch.no_grad()
    def logit_error(self, reply: Reply) -> float:
        """The largest difference from one stock pass with no cache. NaN counts as infinite."""
        tokens = torch.tensor([[*reply.prompt, *reply.tokens[:-1]]])
        expected = self.stock(tokens, use_cache=False).logits[0, reply.reused :]
        found = torch.stack(reply.logits).cpu()
        assert found.shape == expected.shape
        return (found - expected).abs().nan_to_num(nan=torch.inf).max().item()


@cache
def load(name: str) -> Subject:
    torch.set_num_threads(1)
    if name == "smollm":
        prose = " ".join((Path(__file__).parents[2] / "LICENSE").read_text("utf-8").split())
        text = AutoTokenizer.from_pretrained(SMOLLM).encode(prose)
    else:
        seeded = torch.Generator().manual_seed(0)
        text = torch.randint(TINY["vocab_size"], (2000,), generator=seeded).tolist()
    served, stock = BUILDERS[name]().to(DEVICE), BUILDERS[name]().eval()
    return Subject(name, Runner(served), stock, text)
