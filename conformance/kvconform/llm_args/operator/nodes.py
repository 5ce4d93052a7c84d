"""A YAML document as a tree in which every node knows its place in the text.

`start` and `end` are offsets, half-open, and include a node's anchor and tag.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class Node:
    start: int
    end: int


@dataclass(eq=False)
class Alias(Node):
    target: Node


@dataclass(eq=False)
class Scalar(Node):
    text: str
    style: str  # one of ' " | >, or empty if plain
    tag: str | None

    @property
    def is_null(self) -> bool:
        return not self.style and self.text in ("", "~", "null", "Null", "NULL")


@dataclass(eq=False)
class Sequence(Node):
    items: list[Node]


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    key: Node
    value: Node

    @property
    def is_merge(self) -> bool:
        return self.name == "<<" and isinstance(self.key, Scalar) and not self.key.style


@dataclass(eq=False)
class Mapping(Node):
    flow: bool
    written: list[Entry]
    bases: list["Mapping"]  # what `<<` merges in, the strongest first
    entries: dict[str, Entry] = field(init=False)  # what a loader ends up with

    def __post_init__(self) -> None:
        self.entries = {}
        for base in reversed(self.bases):
            self.entries |= base.entries
        self.entries |= {entry.name: entry for entry in self.written if not entry.is_merge}

    def lineage(self) -> Iterator["Mapping"]:
        """This mapping and all that it merges in, the strongest first."""
        yield self
        for base in self.bases:
            yield from base.lineage()

    def duplicates(self) -> Iterator[tuple[Entry, Entry]]:
        """Pairs of an entry and the later one that silently replaces it."""
        for mapping in self.lineage():
            seen: dict[str, Entry] = {}
            for entry in mapping.written:
                if entry.name in seen and not entry.is_merge:
                    yield seen[entry.name], entry
                seen[entry.name] = entry


def resolve(node: Node) -> Node:
    return node.target if isinstance(node, Alias) else node


def descend(node: Node, path: tuple[str | int, ...]) -> tuple[Node, Node | None]:
    """The last key or item that exists along `path`, and the value if all of the path does."""
    reached = node
    for step in path:
        node = resolve(node)
        if isinstance(node, Mapping) and isinstance(step, str) and step in node.entries:
            reached, node = node.entries[step].key, node.entries[step].value
        elif isinstance(node, Sequence) and isinstance(step, int) and step < len(node.items):
            reached = node = node.items[step]
        else:
            return reached, None
    return reached, resolve(node)
