"""`--impl=kvref`. With `--impl-option memory=listed` it lists its copies and needs no torch."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kvconform import __version__
from kvconform.adapters import check_options
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.kvref import hosting, ranks, trtllm
from kvconform.adapters.kvref.batching import made_for_device
from kvconform.adapters.kvref.manager import Manager, owns_tensors
from kvconform.adapters.kvref.timed import TimedCache
from kvconform.protocol import Capability, Declaration, DeviceError, Parsed, Setup
from kvref import InvalidSetupError
from kvref.config import parse

__all__ = ["Implementation", "Manager", "kvconform_implementation"]

_WITH_TENSORS = {
    Capability.TENSORS,
    Capability.STORE,
    Capability.DTYPE,
    Capability.LAYOUTS,
    Capability.RANKS,
    Capability.SCALES,
    Capability.LORA_NAMES,
}


def _require_device(setup: Setup) -> None:
    from kvref.storage import pick_device

    if setup.options.get("memory") == "listed":
        raise DeviceError("with memory=listed kvref has no tensors, so it takes no --device")
    try:
        pick_device(setup.device)
    except InvalidSetupError as error:
        raise DeviceError(str(error)) from None


def _declare_connector(given: Mapping[str, str]) -> Declaration:
    options, others = ConnectorOptions.take(given)
    check_options("kvref with a connector", others, {}, options.names())
    trtllm.load_classes(options.module, options.connector)
    warnings = [hosting.IMITATION_WARNING]
    engine = Declaration("kvref", __version__, hosting.CAPABILITIES, warnings=warnings)
    return options.declare(engine)


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        if "connector" in options:
            return _declare_connector(options)
        if owns_tensors(options):
            return Declaration("kvref", __version__, set(Capability), device="cpu")
        return Declaration("kvref", __version__, set(Capability) - _WITH_TENSORS)

    def create(self, setup: Setup) -> Any:
        if setup.device:
            _require_device(setup)
        if "connector" in setup.options:
            options, _ = ConnectorOptions.take(setup.options)
            host = partial(hosting.Host, options=options)
            return made_for_device(host, replace(setup, options={}))
        return ranks.create(Manager, setup)

    def create_timed(self, setup: Setup) -> TimedCache:
        return TimedCache(setup)

    def parse(self, llm_args: dict[str, Any]) -> Parsed:
        settings, warnings = parse(llm_args)
        return Parsed(settings.model_dump(), [str(warning) for warning in warnings])


kvconform_implementation = Implementation()
