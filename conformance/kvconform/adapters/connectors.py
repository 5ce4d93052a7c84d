"""The `--impl-option` values that describe a connector under test, whichever engine it runs in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from kvconform.protocol import Capability, Declaration, Entries, Layout, Setup


@dataclass(frozen=True)
class ConnectorOptions:
    connector: str
    module: str | None = None
    extra: str = "{}"
    """The connector's settings, as a JSON object. `{store}` stands for a folder that is new in each
    case. Under vLLM, the values `"{pages}"` and `"{bytes}"` stand for the size of the store."""
    shared: str = "yes"
    threads: str = "yes"
    without: str = ""
    """The capabilities that the connector does not support, separated by commas."""
    granularity: str = "1"
    blocks: str = ""
    """The block sizes that the connector supports, separated by commas. If empty, any size."""
    entries: str = ""
    """The folder or `redis://` URL that holds the store's entries, if that is not `{store}`."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def take(
        cls, options: Mapping[str, str], **defaults: str
    ) -> tuple["ConnectorOptions", dict[str, str]]:
        """Split `options` into the connector's and the rest. A bad value raises `ValueError`."""
        names = cls.names()
        taken = cls(**defaults | {key: options[key] for key in options.keys() & names})
        for key, value in ("shared", taken.shared), ("threads", taken.threads):
            if value not in ("yes", "no"):
                raise ValueError(f"{key}={value} should be yes or no")
        if not taken.granularity.isdecimal():
            raise ValueError(f"granularity={taken.granularity} should be a whole number")
        if taken.blocks and not all(size.isdecimal() for size in taken.blocks.split(",")):
            raise ValueError(f"blocks={taken.blocks} should be in whole numbers")
        taken.settings(Path())  # Raises unless `extra` is a JSON object.
        return taken, {key: value for key, value in options.items() if key not in names}

    def declare(self, engine: Declaration) -> Declaration:
        """Narrow the engine's declaration to what the connector supports."""
        lacking = {Capability(name) for name in self.without.split(",") if name}
        return replace(
            engine,
            capabilities=set(engine.capabilities) - lacking,
            block_sizes=[int(size) for size in self.blocks.split(",")] if self.blocks else None,
            device="cpu",
            connector=self.connector,
            has_threads=self.threads == "yes",
        )

    def settings(self, store: Path | None, pages: int = 1, size: int = 1) -> dict[str, Any]:
        text = self.extra.replace("{store}", json.dumps(str(store))[1:-1])
        text = text.replace('"{pages}"', str(pages)).replace('"{bytes}"', str(size))
        try:
            settings = json.loads(text)
        except ValueError as error:
            raise ValueError(f"extra={self.extra} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise ValueError(f"extra={self.extra} should be a JSON object")
        return settings

    def describe(self, layout: Layout) -> Layout:
        shared, granularity = self.shared == "yes", int(self.granularity)
        traits = replace(layout.traits, shares_store=shared, store_granularity=granularity)
        return replace(layout, traits=traits)

    def place_of_entries(self, setup: Setup) -> Path | Entries:
        if "://" not in self.entries:
            return Path(self.entries or str(setup.store))
        import redis

        client: Entries = redis.Redis.from_url(self.entries)
        return client
