"""Makes the parts of LMDeploy's engine for the suite's layers. They need no model."""

import itertools
import logging
import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import AsyncMock, Mock

import torch
from lmdeploy.pytorch.config import CacheConfig, SchedulerConfig
from lmdeploy.pytorch.engine.engine import Engine
from lmdeploy.pytorch.engine.inputs_maker import InputsMakerAsync, InputsMakerConfig
from lmdeploy.pytorch.messages import SequenceMeta
from lmdeploy.pytorch.paging import Scheduler
from lmdeploy.pytorch.paging.block_manager import base_block_manager
from lmdeploy.pytorch.strategies.ar.engine import AREngineStrategy
from lmdeploy.pytorch.strategies.ar.sequence import ARSequenceStrategy
from lmdeploy.pytorch.strategies.ar_spec.engine import ARSpecEngineStrategy
from lmdeploy.pytorch.strategies.ar_spec.sequence import ARSpecSequenceStrategy

from kvconform.adapters import is_caching
from kvconform.protocol import Setup

# Blocks are stamped in whole seconds, and ties go by address. For a run to be repeatable, a second
# passes between any two readings of this clock.
base_block_manager.time = SimpleNamespace(perf_counter=itertools.count().__next__)
logging.getLogger("lmdeploy").setLevel(logging.WARNING)

RESERVED = 1
"""The engine keeps the first block and the first state for its dummy inputs."""


def new_inputs_maker(setup: Setup) -> Any:
    """Build an `InputsMakerAsync`, with its scheduler and its strategy for allocating ahead."""
    cache = _cache_config(setup)
    # The tokens that are allocated ahead. The default is 16, for blocks of 64.
    limits = SchedulerConfig(sys.maxsize, sys.maxsize, prefill_interval=cache.block_size // 4)
    if setup.max_drafts:
        sequences = ARSpecSequenceStrategy()
        strategy = ARSpecEngineStrategy(limits, cache, setup.max_drafts)
    else:
        sequences, strategy = ARSequenceStrategy(), AREngineStrategy(limits, cache)
    scheduler = Scheduler(limits, cache, SequenceMeta(cache.block_size, sequences))
    config = InputsMakerConfig(
        max_batches=cache.max_batches,
        max_prefill_token_num=cache.max_prefill_token_num,
        role=cache.role,
        block_size=cache.block_size,
        kernel_block_size=cache.kernel_block_size,
        window_size=cache.window_size,
        enable_prefix_caching=cache.enable_prefix_caching,
        prefix_cache_decode_state_interval=cache.prefix_cache_decode_state_interval,
        is_ssm=scheduler.is_ssm,
        spec_decoding=bool(setup.max_drafts),
    )
    executor, checkpoints = SimpleNamespace(device_type="cpu"), scheduler.state_checkpoints
    return InputsMakerAsync(executor, scheduler, checkpoints, None, strategy, None, None, config)


def new_engine(scheduler: Any) -> Any:
    """An `Engine` with no workers and no loop, which is enough for it to sleep and wake up."""
    engine = Engine.__new__(Engine)
    engine.scheduler, engine._engine_loop = scheduler, None
    engine.executor, engine.req_manager = Mock(sleep=AsyncMock()), Mock()
    return engine


def _cache_config(setup: Setup) -> Any:
    """All layers share one block table. It slides only if every layer has a window."""
    kinds = {layer.kind for layer in setup.layers}
    slides = kinds == {"window"}
    blocks = setup.blocks
    if kinds == {"recurrent"}:
        # Such a model's requests still take blocks. The suite cannot see them, so give it plenty.
        blocks *= setup.llm_args["max_seq_len"] // setup.tokens_per_block + 2
    return CacheConfig(
        max_batches=setup.max_requests,
        block_size=setup.tokens_per_block,
        num_cpu_blocks=0,
        num_gpu_blocks=RESERVED + blocks,
        num_reserved_gpu_blocks=RESERVED,
        window_size=setup.layers[0].window if slides else -1,
        enable_prefix_caching=is_caching(setup) and not slides,
        states_shapes=[((1,), torch.float16)] if "recurrent" in kinds else [],
        num_state_caches=RESERVED + setup.blocks,
    )
