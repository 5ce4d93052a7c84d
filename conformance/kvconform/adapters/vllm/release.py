"""All that differs between vLLM's releases, detected from what the installed one has."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm import envs
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from kvconform.adapters import has_parameter
from kvconform.protocol import Layer

_PLANNING = "vllm.v1.core.kv_cache_planning"
TRIED = ("0.22.1", "0.28.0", "0.33.0", "0.35.0", "0.36.0")

# Later releases apply the level only when their engine starts.
logging.getLogger("vllm").setLevel(envs.VLLM_LOGGING_LEVEL)

HAS_RETENTION = has_parameter(specs.KVCacheConfig, "prefix_cache_retention_interval")
FAILS_LOADS_BY_REQUEST = has_parameter(KVConnectorOutput, "failed_recving")
"""Whether a failed load can be reported by request. If not, the model must have one group."""
SPECS_NAME_THEIR_POLICY = hasattr(specs, "KVCacheGroupSpec")
"""Whether a layer's spec also says how it is managed. From 0.35.0 on, a spec has only the shape of
a page, and the layer names its manager."""
HOSTS_CONNECTORS = bool(find_spec(_PLANNING))
"""Whether vLLM has the planning module for which the workers' side of a connector is written."""
HASHES_AHEAD = has_parameter(KVCacheManager, "num_hash_lookahead_tokens")
"""Whether a block's hash can have the next token too, beside a draft model."""
KEEPS_ITS_LOOKAHEAD = hasattr(VllmConfig, "_resolve_num_hash_lookahead_tokens")
"""Whether `VllmConfig` computes `num_hash_lookahead_tokens` only once, when it is made."""
HAS_PLANNER = HOSTS_CONNECTORS and hasattr(import_module(_PLANNING), "plan_kv_cache")
"""Whether one function sizes the pools of all ranks."""
HAS_CPU_TABLES = all(map(find_spec, ["vllm.v1.worker.cpu", "vllm.v1.worker.cpu.block_table"]))
COUNT_HITS = {"log_stats" if has_parameter(Scheduler, "log_stats") else "collect_stats": True}
_INDEXES_OUTPUT = has_parameter(ModelRunnerOutput, "req_id_to_index")


def group(names: list[str], layer: Layer, page: dict[str, Any], *, caching: bool) -> Any:
    """Describe one group of layers. `page` has the fields of its spec that give a page's size."""
    if not SPECS_NAME_THEIR_POLICY:
        config = layer_config(layer, page, caching=caching)
        return specs.KVCacheGroup.from_layers(dict.fromkeys(names, config))
    if layer.kind == "recurrent":
        spec = specs.MambaSpec(**page, mamba_cache_mode="align" if caching else "none")
    elif layer.kind == "window":
        spec = specs.SlidingWindowSpec(**page, sliding_window=layer.window)
    else:
        spec = specs.FullAttentionSpec(**page)
    return specs.KVCacheGroupSpec(names, spec)


def layer_config(layer: Layer, page: dict[str, Any], *, caching: bool) -> Any:
    """Describe one layer, for a release in which a layer names its manager."""
    if layer.kind == "recurrent":
        spec = specs.MambaSpec(**page)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=caching)
    spec = specs.AttentionSpec(**page)
    if layer.kind == "full":
        return managers.FullAttentionManager.layer_config(spec)
    uncached = {} if layer.is_cached else {"rebuilt_by_replay": True}
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=layer.window, **uncached)


def cache_config(blocks: int, groups: list[Any], retention: int | None) -> Any:
    config = specs.KVCacheConfig(blocks, [], groups)
    if HAS_RETENTION:
        config.prefix_cache_retention_interval = retention
    if has_parameter(specs.KVCacheConfig, "needs_kv_cache_zeroing"):
        config.needs_kv_cache_zeroing = config.has_mamba_layers
    return config


def unpadded_drafts(max_requests: int, max_drafts: int) -> dict[str, Any]:
    """Return the settings that keep vLLM from padding a prompt's last token with drafts.

    vLLM may do that if the number of drafts is fixed, so it is given by batch size.
    """
    setting = "num_speculative_tokens_per_batch_size"
    if not has_parameter(SpeculativeConfig, setting):
        return {}
    return {setting: [(1, max_requests, max_drafts)]}


def least_budget(config: Any) -> int:
    """Return the smallest budget of tokens for a step that this release accepts.

    That is a whole block in a release that cannot split a Mamba block, and otherwise 1.
    """
    trial = copy(config)
    trial.scheduler_config = copy(config.scheduler_config)
    trial.scheduler_config.max_num_batched_tokens = 1
    try:
        trial.validate_block_size()
    except AssertionError:
        return int(config.cache_config.block_size)
    return 1


def new_manager(config: Any, max_model_len: int, block: int, *, caching: bool) -> Any:
    sizes = [block, block] if has_parameter(KVCacheManager, "scheduler_block_size") else [block]
    return KVCacheManager(config, max_model_len, *sizes, enable_caching=caching)


def look_up(manager: Any, request: Any) -> tuple[Any, int]:
    blocks, hit, *junction = manager.get_computed_blocks(request)
    if junction:
        (request.shared_prefix_boundary,) = junction
    return blocks, hit


def add_in_flight(request: Any, tokens: int) -> None:
    if hasattr(request, "num_in_flight_tokens"):
        request.num_in_flight_tokens += tokens


def runner_output(ids: list[str], sampled: list[list[int]], from_connector: Any) -> Any:
    index = [{its_id: row for row, its_id in enumerate(ids)}] if _INDEXES_OUTPUT else []
    return ModelRunnerOutput(ids, *index, sampled, kv_connector_output=from_connector)


def take_copies(manager: Any) -> Sequence[Any]:
    if not hasattr(manager, "take_kv_cache_block_copies"):
        return ()
    copies, retained = manager.take_kv_cache_block_copies()
    manager.block_pool.free_blocks(retained)
    return list(copies)


def copies_in(step: Any) -> Sequence[Any]:
    return getattr(step, "kv_cache_block_copies", None) or ()


def tables_in(step: Any) -> Iterator[tuple[str, Sequence[list[int]], bool]]:
    """Yield each request that has new blocks: its id, the blocks by group, and a flag.

    The flag says whether the blocks replace the request's tables, instead of extending them.
    """
    for data in step.scheduled_new_reqs:
        yield data.req_id, data.block_ids, True
    cached = step.scheduled_cached_reqs
    # Newer releases list a request that resumes among the new ones.
    resumed = getattr(cached, "resumed_req_ids", ())
    for its_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
        if block_ids:
            yield its_id, block_ids, its_id in resumed


def plan_tensors(config: Any, kv_config: Any) -> tuple[Any, Any]:
    """Have vLLM's planner add tensors to a `KVCacheConfig`, keeping its number of blocks.

    Returns the scheduler's config and a worker's.
    """
    from vllm.v1.core import kv_cache_planning as planning

    config.cache_config.num_gpu_blocks_override = kv_config.num_blocks
    if SPECS_NAME_THEIR_POLICY:
        plan = planning.get_kv_cache_config_from_groups(config, kv_config.kv_cache_groups, 0)
        kv_config.kv_cache_tensors = plan.kv_cache_tensors
        kv_config.kv_cache_layout = config.cache_config.kv_cache_layout
        return kv_config, kv_config
    # The planner refuses a pool that cannot hold the longest request, and cases ask for such pools.
    config = copy(config)
    config.model_config = copy(config.model_config)
    config.model_config.max_model_len = 1
    groups = kv_config.kv_cache_groups
    layers = dict.fromkeys(name for group in groups for name in group.layer_names)
    for_scheduler, plans = planning.plan_kv_cache(config, [layers], [0], groups)
    return for_scheduler, plans[0]


def runners_connector(config: Any, plan: Any, caches: dict[str, Any]) -> Any:
    """The object through which a model runner calls its connector."""
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

    if has_parameter(ActiveKVConnector, "output_copy_stream"):
        return ActiveKVConnector(config, plan, caches, output_copy_stream=None)
    return ActiveKVConnector(config, caches)


def with_held_transfers(runners_connector: Any, output: Any) -> Any:
    """Add the finished transfers to a step's output, if this release holds them back.

    Newer releases add them only when the engine takes the output.
    """
    if hasattr(runners_connector, "transfer_results_taker"):
        take = runners_connector.transfer_results_taker()
        if take:
            take(output)
    return output


def preempted_since_step(scheduler: Any) -> set[str]:
    """Return the ids of the requests preempted since the last step, which the next will list."""
    return set(getattr(scheduler, "reset_preempted_req_ids", ()))


@contextmanager
def holding_back(scheduler: Any, requests: list[Any]) -> Iterator[None]:
    """Has `schedule` pass over these requests. They keep their place, and may be preempted."""
    if hasattr(scheduler, "current_step"):
        values = {"next_decode_eligible_step": scheduler.current_step + 2}
    else:
        # The scheduler passes over a request whose last token is about to be sampled.
        values = {"num_output_placeholders": 1, "max_tokens": 0}
    running = [request for request in requests if request.status == RequestStatus.RUNNING]
    before = [(request, name, getattr(request, name)) for request in running for name in values]
    for request, name, _ in before:
        setattr(request, name, values[name])
    yield
    for request, name, value in before:
        setattr(request, name, value)
