"""One valid manager from several, with any of its capabilities left out."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import reconfigured
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import Variant
from kvconform.protocol import Capability

_SWITCHES = {
    Capability.ENABLE_BLOCK_REUSE: Capability.REUSE,
    Capability.ENABLE_PARTIAL_REUSE: Capability.PARTIAL_REUSE,
}
"""Each setting of `kv_cache_config`, with what it turns off."""


class _Limited(Hooked):
    """Turns off the capabilities in `lacks`, and ignores the settings that go with them."""

    lacks: ClassVar[frozenset[Capability]]

    def __init__(self, setup: protocol.Setup) -> None:
        switches = {
            switch.value: feature not in self.lacks
            for switch, feature in _SWITCHES.items()
            if feature in self.lacks or switch in self.lacks
        }
        ignored = ["block_reuse_config"] if Capability.REUSE in self.lacks else []
        super().__init__(reconfigured(setup, switches, without=ignored))

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        if Capability.CONVERSATIONS in self.lacks:
            request = replace(request, conversation=None)
        return super().admit(request)


def mix(
    name: str,
    parts: Collection[Variant],
    lacks: Iterable[Capability] = (),
    traits: dict[str, Any] | None = None,
) -> Variant:
    """A variant that inherits from every part. It declares `traits` too, unless a part differs."""
    classes: list[Any] = [part.manager for part in parts]
    lacking = frozenset(lacks).union(*(part.lacks for part in parts))
    declares = dict(traits or {})
    if Capability.POLICIES in lacking and Capability.RECURRENT not in lacking:
        declares["retention"] = "unspecified"  # kvref takes snapshots only where a policy says.
    for manager in classes:
        declares |= manager.declares
    fields = {"declares": declares, "lacks": lacking}
    has_tensors = Capability.TENSORS not in lacking and any(p.memory == "tensors" for p in parts)
    manager = type(name, (_Limited, *classes), fields)
    return Variant(name, manager, lacking, memory="tensors" if has_tensors else "listed")
