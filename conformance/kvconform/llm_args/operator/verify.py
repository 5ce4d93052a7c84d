"""Reading an edited text back, to prove that one rename is all that changed in its meaning."""

from kvconform.llm_args.operator.findings import FileError
from kvconform.llm_args.operator.models import BLOCK
from kvconform.llm_args.operator.nodes import Alias, Mapping, Node, Scalar, Sequence, resolve
from kvconform.llm_args.operator.search import Survey

# The old path, and the new one or None.
Change = tuple[tuple[str, ...], tuple[str, ...] | None]


def reads_back(before: Survey, text: str, changes: dict[Mapping, Change]) -> bool:
    """Whether `text` is the file with each change made in its site's mapping, and no other."""
    try:
        after = Survey(text)
    except FileError:
        return False
    if [site.path for site in before.sites] != [site.path for site in after.sites]:
        return False
    return len(before.faults) == len(after.faults) and _Comparison(before, after, changes).same()


class _Comparison:
    def __init__(self, before: Survey, after: Survey, changes: dict[Mapping, Change]) -> None:
        self.before = before
        self.after = after
        self.changes = changes
        self.sites = {site.mapping for site in before.sites}
        # An anchored mapping that a changed block draws on has to change where it is written.
        self.templates: set[Node] = set()
        for mapping in changes:
            self.templates.update(mapping.lineage())
            self._collect(mapping.entries[BLOCK].value)

    def _collect(self, node: Node) -> None:
        node = resolve(node)
        if isinstance(node, Mapping):
            for mapping in node.lineage():
                self.templates.add(mapping)
                for entry in mapping.written:
                    if not entry.is_merge:
                        self._collect(entry.value)

    def same(self) -> bool:
        return self._all_same(self.before.documents, self.after.documents)

    def _all_same(self, old: list[Node], new: list[Node]) -> bool:
        return len(old) == len(new) and all(map(self._same, old, new))

    def _same(self, old: Node, new: Node) -> bool:
        if isinstance(old, Alias) != isinstance(new, Alias):
            return False
        is_template = old in self.templates
        old, new = resolve(old), resolve(new)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            if old in self.sites:
                return self._same_site(old, new)
            if is_template:
                return True
            return list(old.entries) == list(new.entries) and all(
                self._same(entry.value, new.entries[name].value)
                for name, entry in old.entries.items()
            )
        if isinstance(old, Sequence) and isinstance(new, Sequence):
            return self._all_same(old.items, new.items)
        if isinstance(old, Scalar) and isinstance(new, Scalar) and old in self.before.strings:
            return self._all_same(self.before.strings[old], self.after.strings.get(new, []))
        return _plain(old) == _plain(new)

    def _same_site(self, old: Mapping, new: Mapping) -> bool:
        source, destination = self.changes.get(old, ((BLOCK,), (BLOCK,)))
        touched = {BLOCK, source[0]}
        if destination:
            touched.add(destination[0])
        expected, found = (
            {name: _plain(entry.value) for name, entry in side.entries.items() if name in touched}
            for side in (old, new)
        )
        if old in self.changes:
            _apply(expected, source, destination)
            _drop_emptied_section(expected, source)
            _drop_emptied_section(found, source)
        others = [name for name in old.entries if name not in touched]
        return (
            expected == found
            and others == [name for name in new.entries if name not in touched]
            and all(self._same(old.entries[n].value, new.entries[n].value) for n in others)
        )


def _plain(node: Node) -> object:
    node = resolve(node)
    if isinstance(node, Mapping):
        return {name: _plain(entry.value) for name, entry in node.entries.items()}
    if isinstance(node, Sequence):
        return [_plain(item) for item in node.items]
    assert isinstance(node, Scalar)
    return node.text, node.style, node.tag


def _apply(data: dict[str, object], old: tuple[str, ...], new: tuple[str, ...] | None) -> None:
    value = _parent(data, old).pop(old[-1])
    if new is not None:
        _parent(data, new)[new[-1]] = value


def _drop_emptied_section(data: dict[str, object], old: tuple[str, ...]) -> None:
    """An empty section of the block means the same as none."""
    block = data.get(BLOCK)
    if len(old) > 2 and isinstance(block, dict) and block.get(old[1]) == {}:
        del block[old[1]]


def _parent(data: dict[str, object], path: tuple[str, ...]) -> dict[str, object]:
    for name in path[:-1]:
        child = data.setdefault(name, {})
        assert isinstance(child, dict)
        data = child
    return data
