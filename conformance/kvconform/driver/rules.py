"""Which positions each kind of layer reads and writes, as the spec has it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from kvconform.protocol import Group, Layer


def blocks_for(tokens: int, block: int) -> int:
    return -(-tokens // block)


def pages_per_block(group: Group, block: int) -> int:
    """How many of the group's pages one block of the manager's takes."""
    return block // (group.tokens_per_block or block)


@dataclass(frozen=True)
class Rule:
    """A token reads the first `sinks` positions, and the `recent` ones just before itself."""

    recent: int = sys.maxsize
    sinks: int = 0
    stride: int = 1
    """Of each run of this many positions, only the last has a slot."""
    is_state: bool = False
    """Whether a step writes only one value: the state after its last token."""
    is_cached: bool = True
    """False if a token reads nothing from before its request's hit."""

    @classmethod
    def of(cls, layer: Layer) -> "Rule":
        match layer.kind:
            case "full":
                return cls()
            case "window":
                return cls(recent=layer.window - 1, sinks=layer.sinks, is_cached=layer.is_cached)
            case "recurrent":
                return cls(recent=1, is_state=True)
            case "compressed":
                return cls(stride=layer.ratio)

    @classmethod
    def of_group(cls, layers: Iterable[Layer]) -> "Rule":
        """The rule of a group. Its layers may differ in their sinks, and the most sinks count."""
        return max(map(cls.of, layers), key=lambda rule: rule.sinks)

    @property
    def keeps_all(self) -> bool:
        return self.recent == sys.maxsize

    def reads(self, position: int, hit: int = 0) -> list[range]:
        """The earlier positions that computing `position` needs, for a request with this hit."""
        first = max(0 if self.is_cached else hit, position - self.recent)
        spans = [range(min(self.sinks, first)), range(first, position)]
        return [span for span in spans if span]

    def writes(self, step: range) -> range:
        return step[-1:] if self.is_state else step

    def blocks_read(self, position: int, block: int) -> set[int]:
        return {
            index
            for span in self.reads(position)
            for index in range(span.start // block, blocks_for(span.stop, block))
        }
