"""Imports nano-vllm's scheduler from a checkout, for the adapter and the scripts."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

UNLIMITED = sys.maxsize


@cache
def load(checkout: str) -> SimpleNamespace:
    folder = Path(checkout, "nanovllm").resolve()
    if not (folder / "engine" / "scheduler.py").is_file():
        raise ValueError(f"{checkout} is not a checkout of nano-vllm")
    # The package's `__init__` imports the model, and with it the GPU kernels.
    package = sys.modules["nanovllm"] = ModuleType("nanovllm")
    package.__path__ = [str(folder)]
    return SimpleNamespace(
        Scheduler=import_module("nanovllm.engine.scheduler").Scheduler,
        Sequence=import_module("nanovllm.engine.sequence").Sequence,
        SamplingParams=import_module("nanovllm.sampling_params").SamplingParams,
    )


def new_scheduler(nano: SimpleNamespace, blocks: int, block_size: int) -> Any:
    """Make a `Scheduler` as `LLMEngine` does.

    The config is a stand-in: a real one needs a model, and a block size that 256 divides.
    """
    config = SimpleNamespace(
        max_num_seqs=UNLIMITED,
        max_num_batched_tokens=UNLIMITED,
        eos=-1,
        num_kvcache_blocks=blocks,
        kvcache_block_size=block_size,
    )
    return nano.Scheduler(config)


def add(nano: SimpleNamespace, scheduler: Any, prompt: list[int], max_tokens: int) -> Any:
    """What `LLMEngine.add_request` does."""
    seq = nano.Sequence(prompt, nano.SamplingParams(max_tokens=max_tokens))
    # The engine sets this on the class, but here schedulers of several sizes live side by side.
    seq.block_size = scheduler.block_manager.block_size
    scheduler.add(seq)
    return seq


def step(scheduler: Any) -> None:
    """What `LLMEngine.step` does, with a model that always samples 0."""
    batch, is_prefill = scheduler.schedule()
    scheduler.postprocess(batch, [0] * len(batch), is_prefill)
