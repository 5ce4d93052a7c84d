"""vLLM's configuration for the suite's model."""

import json
from copy import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm import ModelRegistry
from vllm import config as configs

from kvconform.adapters import is_caching
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.model import (
    HEAD_SIZE,
    HEADS,
    EmptyForCausalLM,
    dtype_of,
    max_model_len,
)
from kvconform.protocol import Setup

MAX_REQUESTS = 1024


@cache
def _template(
    longest: int, step_tokens: int, is_async: bool, max_drafts: int, has_eagle: bool
) -> Any:
    """Build a `VllmConfig`. That takes tens of milliseconds, so it is cached and then copied."""
    # A real architecture would be inspected in a slow subprocess that needs more packages.
    ModelRegistry.register_model(EmptyForCausalLM.__name__, EmptyForCausalLM)
    description = {
        "architectures": [EmptyForCausalLM.__name__],
        "model_type": "llama",
        "max_position_embeddings": longest,
        "num_attention_heads": HEADS,
        "hidden_size": HEADS * HEAD_SIZE,
    }
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description))
        model = configs.ModelConfig(model=folder, skip_tokenizer_init=True, dtype="float16")
        config = configs.VllmConfig(
            model_config=model,
            device_config=configs.DeviceConfig("cpu"),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=longest,
                is_encoder_decoder=False,
                max_num_seqs=MAX_REQUESTS,
                max_num_batched_tokens=max(step_tokens, MAX_REQUESTS),
                async_scheduling=is_async,
            ),
        )
        if has_eagle:
            ModelRegistry.register_model(f"Eagle{EmptyForCausalLM.__name__}", EmptyForCausalLM)
            config.speculative_config = configs.SpeculativeConfig(
                method="eagle",
                model=folder,
                num_speculative_tokens=max_drafts or 1,
                target_model_config=model,
                target_parallel_config=config.parallel_config,
                **release.unpadded_drafts(MAX_REQUESTS, max_drafts or 1),
            )
    if max_drafts and not has_eagle:
        config.speculative_config = configs.SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=max_drafts,
            prompt_lookup_max=1,
            target_model_config=model,
            target_parallel_config=config.parallel_config,
            **release.unpadded_drafts(MAX_REQUESTS, max_drafts),
        )
    return config


def engine_config(setup: Setup, *, is_async: bool) -> Any:
    """Return a `VllmConfig` for this setup, whose sections the caller may change."""
    longest, settings = max_model_len(setup), setup.llm_args["kv_cache_config"]
    step_tokens = setup.llm_args.get("max_num_tokens", longest)
    has_eagle = any(layer.is_draft for layer in setup.layers)
    template = _template(longest, step_tokens, is_async, setup.max_drafts, has_eagle)
    config = copy_with_sections(template)
    caching = is_caching(setup)
    has_states = any(layer.kind == "recurrent" for layer in setup.layers)
    config.cache_config.block_size = setup.tokens_per_block
    config.cache_config.enable_prefix_caching = caching
    config.cache_config.mamba_cache_mode = "align" if caching and has_states else "none"
    # The folder's name keeps cases apart in a server that outlives them.
    name = f"{setup.store.name}-{setup.model}" if setup.store else setup.model
    config.model_config.model = config.model_config.served_model_name = name
    config.model_config.dtype = dtype_of(setup)
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = setup.ranks
    if has_eagle and release.KEEPS_ITS_LOOKAHEAD:
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
    if settings.get("event_buffer_max_size"):
        config.kv_events_config = configs.KVEventsConfig(True, publisher="null")
    return config


def copy_with_sections(config: Any) -> Any:
    config = copy(config)
    for section in ("cache", "compilation", "model", "parallel", "scheduler"):
        setattr(config, f"{section}_config", copy(getattr(config, f"{section}_config")))
    return config


def transfer_config(name: str, module: str | None, extra: dict[str, Any]) -> Any:
    """Configure a connector, with the policy `recompute` for failed loads.

    The default policy ends the request, which the protocol has no way to report.
    """
    return configs.KVTransferConfig(
        kv_connector=name,
        kv_connector_module_path=module,
        kv_connector_extra_config=extra,
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
    )
