"""`--impl=vllm`: vLLM's own cache manager and scheduler, unpatched, on the CPU.

backends/vllm/README.md has its options, and docs/connectors.md those for a real connector.
"""

import os
from collections.abc import Mapping
from dataclasses import replace

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import vllm

from kvconform.adapters import check_options, require_cpu, untried
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.vllm import registry, release
from kvconform.adapters.vllm.manager import ManagerDriver
from kvconform.adapters.vllm.scheduler import SchedulerDriver
from kvconform.adapters.vllm.timed import TimedCache
from kvconform.protocol import Capability, Declaration, Manager, Setup

_OPTIONS = {
    "driver": ("scheduler", "manager"),
    "scheduling": ("sync", "async"),
    "retention": ("every_block", "prompt_end", "N"),
}
_COMMON = {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
    Capability.PROBE,
    Capability.CACHED_PAGES,
    Capability.WINDOW,
    Capability.WINDOW_MIXES,
    Capability.RESET,
    Capability.RUN_AHEAD,
    Capability.WEIGHT_UPDATES,
    Capability.REPLICAS,
}
# It is the scheduler that calls connectors, and that ends chunks where Mamba states are cached.
_SCHEDULER_ONLY = {
    *(Capability.CONNECTOR, Capability.CONNECTOR_MIXES, Capability.RECURRENT),
    *(Capability.STATS, Capability.EVENTS, Capability.DRAFTS, Capability.DISAGGREGATED),
    Capability.DRAFT_CACHE,
}
_WITH_PLANNER = {Capability.GROUP_BLOCK_SIZES, Capability.BYTE_BUDGET}
_HYBRIDS = {Capability.WINDOW, Capability.WINDOW_MIXES, Capability.RECURRENT}
_WITH_WORKERS = {
    *(Capability.TENSORS, Capability.STORE),
    *(Capability.DTYPE, Capability.LAYOUTS, Capability.RANKS, Capability.LORA_NAMES),
}
_SCHEDULER_WARNING = (
    "vLLM's scheduler is driven differently than in a server: the suite's adapter sets each step's "
    "token budget, hides requests that the suite leaves idle, and reports each sampled token late. "
    "NumPy stands in for the kernel that maps positions to slots."
)
_MANAGER_WARNING = (
    "The adapter makes the scheduler's calls on `KVCacheManager`, and reads its tables there."
)
_TABLES_WARNING = "The adapter keeps the runner's block tables, from each `SchedulerOutput`."
_WORKERS_WARNING = "The model runner's kernels that zero and copy blocks are replaced for the CPU."


def _connector(options: Mapping[str, str]) -> tuple[ConnectorOptions, dict[str, str]]:
    return ConnectorOptions.take(options, **registry.DEFAULTS.get(options["connector"], {}))


def _is_async(options: Mapping[str, str]) -> bool:
    return options.get("scheduling", "async" if "connector" in options else "sync") == "async"


def _driver_warnings(options: Mapping[str, str]) -> list[str]:
    if options.get("driver") == "manager":
        return [_MANAGER_WARNING]
    return [_SCHEDULER_WARNING] + ([] if release.HAS_CPU_TABLES else [_TABLES_WARNING])


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        warnings = untried("vLLM", vllm.__version__, *release.TRIED) + _driver_warnings(options)
        if options.get("retention", "every_block") != "every_block" and not release.HAS_RETENTION:
            raise ValueError(f"vLLM {vllm.__version__} has no `prefix_cache_retention_interval`")
        capabilities = _COMMON | (set() if options.get("driver") == "manager" else _SCHEDULER_ONLY)
        if release.HAS_PLANNER and options.get("driver") != "manager":
            capabilities |= _WITH_PLANNER
        if _is_async(options):
            # The asynchronous scheduler reserves for drafts before they have been proposed.
            capabilities -= {Capability.DRAFTS, Capability.DRAFT_CACHE}
        plain = Declaration("vllm", vllm.__version__, capabilities, warnings=warnings)
        if "connector" not in options:
            check_options("vllm", options, _OPTIONS)
            return plain
        if not release.HOSTS_CONNECTORS:
            raise ValueError(f"connectors run on vLLM 0.33.0 and 0.36.0, not {vllm.__version__}")

        from kvconform.adapters.vllm.hosting import takes_hybrids

        connector, others = _connector(options)
        known = _OPTIONS | {"driver": ("scheduler",)}
        check_options("vllm with a connector", others, known, connector.names())
        if not connector.module and connector.connector in registry.NOT_RUN:
            raise ValueError(f"{connector.connector}: {registry.NOT_RUN[connector.connector]}")
        # A connector's events and hits are about its own store.
        lacking = {Capability.EVENTS, Capability.STATS, Capability.CACHED_PAGES}
        lacking |= {Capability.WEIGHT_UPDATES, Capability.REPLICAS, Capability.DISAGGREGATED}
        lacking |= {Capability.DRAFT_CACHE, *_WITH_PLANNER}
        if not takes_hybrids(connector):
            lacking |= _HYBRIDS
        warnings += [_WORKERS_WARNING, *registry.replace_devices(connector)]
        capabilities = (capabilities - lacking) | _WITH_WORKERS
        return connector.declare(replace(plain, capabilities=capabilities, warnings=warnings))

    def create(self, setup: Setup) -> Manager:
        require_cpu("vllm", setup)
        if "connector" in setup.options:
            from kvconform.adapters.vllm.hosting import Host

            connector, _ = _connector(setup.options)
            # A case's second process makes managers without a declaration.
            registry.replace_devices(connector)
            return Host(setup, connector, is_async=_is_async(setup.options))
        if setup.options.get("driver") == "manager":
            return ManagerDriver(setup)
        return SchedulerDriver(setup, is_async=_is_async(setup.options))

    def create_timed(self, setup: Setup) -> TimedCache:
        return TimedCache(setup)


kvconform_implementation = Implementation()
