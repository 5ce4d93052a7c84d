"""The connectors that `kv_connector_config.connector` can name."""

from typing import NamedTuple


class Preset(NamedTuple):
    connector_module: str
    connector_scheduler_class: str
    connector_worker_class: str


PRESETS = {
    "lmcache": Preset(
        "lmcache.integration.tensorrt_llm.tensorrt_adapter",
        "LMCacheKvConnectorScheduler",
        "LMCacheKvConnectorWorker",
    ),
    "lmcache-mp": Preset(
        "lmcache.integration.tensorrt_llm.tensorrt_mp_adapter",
        "LMCacheMPKvConnectorScheduler",
        "LMCacheMPKvConnectorWorker",
    ),
    "kvbm": Preset(
        "kvbm.trtllm_integration.connector",
        "DynamoKVBMConnectorLeader",
        "DynamoKVBMConnectorWorker",
    ),
    "mooncake-store": Preset(
        "tensorrt_llm._torch.pyexecutor.connectors.mooncake_store",
        "MooncakeStoreConnectorScheduler",
        "MooncakeStoreConnectorWorker",
    ),
}
