"""`kv_connector_config` and the section inside it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from kvref.config import rules
from kvref.config.presets import PRESETS
from kvref.config.section import Section, setting

BinarySize = Annotated[
    str, Field(pattern=r"^ *[0-9]+(\.[0-9]+)? *(([KkMmGgTt][Ii])?[Bb])? *$", examples=["16GiB"])
]


class MooncakeStoreConfig(Section):
    """This server's place in a Mooncake pool."""

    location = ("kv_connector_config", "mooncake_store")
    rules = rules.MOONCAKE

    pool: str = setting("The pool's master, or the file that describes the pool.")
    model_key: str = setting("Names the checkpoint. Servers that agree on it share pages.")
    role: Literal["both", "producer", "consumer", "capacity"] = setting(
        "Whether this server writes, reads, does both, or only gives memory.", default="both"
    )
    segment_size: NonNegativeInt | BinarySize = setting(
        "The memory that each rank gives, in bytes or binary units. GB is refused as ambiguous.",
        default="16GiB",
    )
    transfer_batch_size: PositiveInt = setting("How many pages one call moves.", default=64)
    stage_through_host: bool = setting("Pass pages through host memory. Always on.", default=True)
    master_timeout: NonNegativeFloat = setting(
        "How many seconds the master has to answer.", default=60.0, added_bounds=True
    )
    namespace: str | None = setting("Keeps deployments in one pool apart.", default=None)
    local_hostname: str | None = setting("The address that peers connect to.", default=None)
    run_dir: str | None = setting("A directory for the client's files.", default=None)

    def _resolve(self) -> None:
        self.fill(stage_through_host=True)


class KvCacheConnectorConfig(Section):
    """A KV store outside the manager."""

    location = ("kv_connector_config",)
    rules = rules.CONNECTOR

    connector: Literal["lmcache", "lmcache-mp", "kvbm", "mooncake-store"] | None = setting(
        "A preset, which supplies the module and classes that are left out.", default=None
    )
    connector_module: str | None = setting("The module that has the two classes.", default=None)
    connector_scheduler_class: str | None = setting("The scheduler's half.", default=None)
    connector_worker_class: str | None = setting("The worker's half.", default=None)
    server_url: str | None = setting("Where the store is, if in another process.", default=None)
    mooncake_store: MooncakeStoreConfig | None = setting(
        "This server's place in a Mooncake pool.", default=None
    )

    def _resolve(self) -> None:
        if self.connector:
            preset = PRESETS[self.connector]
            if self.connector_module is None:
                self.fill(connector_module=preset.connector_module)
            if self.connector_scheduler_class is None:
                self.fill(connector_scheduler_class=preset.connector_scheduler_class)
            if self.connector_worker_class is None:
                self.fill(connector_worker_class=preset.connector_worker_class)
