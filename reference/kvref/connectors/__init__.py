"""KV connectors: stores outside the manager, attached through `kv_connector_config`."""

from kvref.connectors.hooks import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    RequestData,
    RequestInfo,
    SchedulerOutput,
    Tables,
)

__all__ = [
    "KvCacheConnectorScheduler",
    "KvCacheConnectorWorker",
    "KvCacheLayout",
    "RequestData",
    "RequestInfo",
    "SchedulerOutput",
    "Tables",
]
