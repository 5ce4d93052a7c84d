"""`--impl=kvref`. With `--impl-option memory=listed` it lists its copies and needs no torch."""

from collections.abc import Mapping
from typing import Any

from kvconform import __version__
from kvconform.adapters.kvref.manager import Manager, owns_tensors
from kvconform.adapters.kvref.timed import TimedCache
from kvconform.protocol import Capability, Declaration, DeviceError, Parsed, Setup
from kvref import InvalidSetupError
from kvref.config import parse

__all__ = ["Implementation", "Manager", "kvconform_implementation"]


def _require_device(setup: Setup) -> None:
    from kvref.storage import pick_device

    if not owns_tensors(setup.options):
        raise DeviceError("with memory=listed kvref has no tensors, so it takes no --device")
    try:
        pick_device(setup.device)
    except InvalidSetupError as error:
        raise DeviceError(str(error)) from None


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        if owns_tensors(options):
            return Declaration("kvref", __version__, set(Capability), device="cpu")
        lacking = {Capability.TENSORS, Capability.STORE}
        return Declaration("kvref", __version__, set(Capability) - lacking)

    def create(self, setup: Setup) -> Manager:
        if setup.device:
            _require_device(setup)
        return Manager(setup)

    def create_timed(self, setup: Setup) -> TimedCache:
        return TimedCache(setup)

    def parse(self, llm_args: dict[str, Any]) -> Parsed:
        settings, warnings = parse(llm_args)
        return Parsed(settings.model_dump(), [str(warning) for warning in warnings])


kvconform_implementation = Implementation()
