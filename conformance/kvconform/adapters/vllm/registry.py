"""Every connector in vLLM's registry: how it is run, or why it is not."""

from functools import cache

from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.vllm import device

_EXAMPLE = '{"shared_storage_path": "{store}"}'
_OFFLOADING = '{"cpu_bytes_to_use": "{bytes}"}'
_SIMPLE = '{"cpu_bytes_to_use": "{bytes}", "num_cpu_blocks": "{pages}"}'
_BOTH = (
    '{"connectors": ['
    '{"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both", '
    f'"kv_connector_extra_config": {_SIMPLE}}}, '
    '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both", '
    f'"kv_connector_extra_config": {_OFFLOADING}}}]}}'
)

_IN_MEMORY = {"shared": "no", "threads": "no"}
DEFAULTS: dict[str, dict[str, str]] = {
    # It hits only where a whole prompt comes again.
    "ExampleConnector": {"extra": _EXAMPLE, "threads": "no", "granularity": "0"},
    "LMCacheMPConnector": {},
    "MultiConnector": {"extra": _BOTH, **_IN_MEMORY},
    "OffloadingConnector": {"extra": _OFFLOADING, **_IN_MEMORY},
    "SimpleCPUOffloadConnector": {"extra": _SIMPLE, **_IN_MEMORY},
}
"""The default `--impl-option` values of each connector that can be run."""

_NO_STORE = "It passes one request's KV from a prefill server to a decode server, and has no store."
_DUMMY = "It fills the cache with dummy values, by design."
NOT_RUN = {
    "DecodeBenchConnector": _DUMMY,
    "ExampleHiddenStatesConnector": "It saves hidden states for training, and never loads.",
    "FlexKVConnectorV1": "It needs the `flexkv` package, whose workers use CUDA's IPC.",
    "HF3FSKVConnector": "It needs a 3FS mount, and gathers with Triton kernels on CUDA streams.",
    "HiSparseConnector": "It pages a running request's KV for sparse attention, with CUDA kernels.",
    "LMCacheConnectorV1": "Its engine runs in the worker, and moves KV with CUDA kernels.",
    "MoRIIOConnector": _NO_STORE,
    "MooncakeConnector": _NO_STORE,
    "MooncakePullConnector": _NO_STORE,
    "MooncakeStoreConnector": "It needs Mooncake's master and engine, and has not been tried.",
    "NixlConnector": _NO_STORE,
    "NixlPullConnector": _NO_STORE,
    "NixlPushConnector": _NO_STORE,
    "PrefillBenchConnector": _DUMMY,
    "UMBPStoreConnector": "It needs a UMBP store, and has not been tried.",
}

_STAND_INS = {
    "OffloadingConnector": cache(device.under_offloading),
    "SimpleCPUOffloadConnector": cache(device.under_simple_offloading),
}


def replace_devices(options: ConnectorOptions) -> list[str]:
    """Replace the connector's GPU code with stand-ins, and return a warning for each replacement.

    That includes the connectors within a `MultiConnector`.
    """
    return [
        f"In {name}, these are replaced for the CPU: {install()}."
        for name, install in _STAND_INS.items()
        if options.connector == name or f'"{name}"' in options.extra
    ]
