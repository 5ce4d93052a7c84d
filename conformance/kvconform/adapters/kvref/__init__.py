"""`--impl=kvref`. With `--impl-option memory=listed` it lists its copies and needs no torch."""

from collections.abc import Mapping

from kvconform import __version__
from kvconform.adapters.kvref.manager import Manager, owns_tensors
from kvconform.protocol import Capability, Declaration, Setup

__all__ = ["Implementation", "Manager", "kvconform_implementation"]


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        lacking = set() if owns_tensors(options) else {Capability.TENSORS, Capability.STORE}
        return Declaration("kvref", __version__, set(Capability) - lacking)

    def create(self, setup: Setup) -> Manager:
        return Manager(setup)


kvconform_implementation = Implementation()
