"""The smallest edits of the text that rename, move or remove one entry of a mapping."""

import re

from kvconform.llm_args.operator.nodes import Entry, Mapping, Scalar, resolve
from kvconform.llm_args.operator.sources import LINE_END, Edit, Source

_COMMA = re.compile(r"(?:\s|#[^\r\n]*[\r\n])*(,[ \t]*)")


class Editor:
    """Edits for `entry`, which is written in the mapping `owner`."""

    def __init__(self, source: Source, owner: Mapping, entry: Entry) -> None:
        self.source = source
        self.text = source.text
        self.owner = owner
        self.entry = entry
        self.start = entry.key.start
        self.end = self._end(entry)

    def rename(self, name: str) -> list[Edit]:
        return [Edit(self.start, self.entry.key.end, self._key(name))]

    def nest(self, parent: str, name: str, step: int) -> list[Edit]:
        """Puts the entry, under a new name, into a new mapping in its place."""
        if self.owner.flow and not self._starts_line(self.start):
            inner = f"{self._key(parent)}: {{{self._key(name)}"
            return [Edit(self.start, self.entry.key.end, inner), Edit(self.end, self.end, "}")]
        margin = self._margin(self.start)
        indent = "\t" if "\t" in margin else " " * step
        opening = f"{self._key(parent)}:{' {' if self.owner.flow else ''}\n{margin}{indent}"
        edits = [Edit(self.start, self.entry.key.end, opening + self._key(name))]
        if self.owner.flow:
            return [*edits, Edit(self.end, self.end, f"\n{margin}}}")]
        continued = LINE_END.finditer(self.text, self.start, self.end)
        return edits + [Edit(line.end(), line.end(), indent) for line in continued]

    def hoist(self, name: str) -> list[Edit]:
        """Puts the only entry of this entry's mapping in its place, under a new name."""
        section = self.entry.value
        if not isinstance(section, Mapping) or len(section.written) != 1:
            return []
        (inner,) = section.written
        return [Edit(self.start, inner.key.end, self._key(name)), Edit(self._end(inner), self.end)]

    def move(self, target: Mapping, name: str) -> list[Edit]:
        """Appends this entry to `target` under a new name, and removes it from its owner."""
        end = self._end_of_moved_text(target)
        return self._append(target, self._spelt(name, end)) + self._remove(end)

    def move_to_new_section(self, target: Mapping, parent: str, name: str, step: int) -> list[Edit]:
        """Appends to `target` a new mapping that holds this entry."""
        end = self._end_of_moved_text(target)
        if target.flow:
            section = f"{self._key(parent)}: {{{self._spelt(name, end)}}}"
        else:
            # `_append` replaces this entry's margin with the target's.
            margin = self._margin(self.start)
            section = f"{self._key(parent)}:\n{margin}{self._spelt(name, end)}"
            section = section.replace("\n" + margin, "\n" + margin + " " * step)
        return self._append(target, section) + self._remove(end)

    def copy(self, target: Mapping, name: str) -> list[Edit]:
        return self._append(target, self._spelt(name, self.end))

    def remove(self) -> list[Edit]:
        return self._remove(self.end)

    def _end_of_moved_text(self, target: Mapping) -> int:
        """Between block mappings, the comment at the end of the line moves with the entry."""
        if self.owner.flow or target.flow:
            return self.end
        return self.source.line_end(self.end)

    def _spelt(self, name: str, end: int) -> str:
        """The entry's text up to `end`, under a new name."""
        return self._key(name) + LINE_END.sub("\n", self.text[self.entry.key.end : end])

    def _append(self, target: Mapping, written: str) -> list[Edit]:
        if not target.written:
            return [Edit(target.end - 1, target.end - 1, written)]
        last = target.written[-1]
        margin, after = self._margin(last.key.start), self._end(last)
        if not target.flow:
            written = written.replace("\n" + self._margin(self.start), "\n" + margin)
            after = self.source.line_end(after)
            return [Edit(after, after, f"\n{margin}{written}")]
        separator = f",\n{margin}" if self._starts_line(last.key.start) else ", "
        return [Edit(after, after, separator + written)]

    def _remove(self, end: int) -> list[Edit]:
        if not self.owner.flow:
            # A block mapping with no entries would read as null.
            only = len(self.owner.written) == 1
            return [Edit(self.start, end, "{}") if only else self._erase(end)]
        comma = _COMMA.match(self.text, end)
        if comma and not self.text[end : comma.start(1)].strip():
            return [self._erase(comma.end())]
        index = self.owner.written.index(self.entry)
        if not comma and index:
            comma = _COMMA.match(self.text, self._end(self.owner.written[index - 1]))
        return [self._erase(end), *([Edit(*comma.span(1))] if comma else [])]

    def _erase(self, end: int) -> Edit:
        line_end = self.source.line_end(end)
        rest = self.text[end:line_end]
        if rest.strip():
            return Edit(self.start, line_end - len(rest.lstrip()) if "#" in rest else end)
        if not self._starts_line(self.start):
            return Edit(self.start, line_end)
        # The line end before, not the one after: the last line of a text may have none.
        line_start = self.source.line_start(self.start)
        if line_start == 0:
            following = LINE_END.match(self.text, line_end)
            return Edit(0, following.end() if following else line_end)
        return Edit(line_start - 1 - self.text.endswith("\r\n", 0, line_start), line_end)

    def _key(self, name: str) -> str:
        key = resolve(self.entry.key)
        quote = key.style if isinstance(key, Scalar) and key.style in ("'", '"') else ""
        return quote + name + quote

    def _end(self, entry: Entry) -> int:
        return entry.key.start + len(self.text[entry.key.start : entry.value.end].rstrip())

    def _before(self, offset: int) -> str:
        return self.text[self.source.line_start(offset) : offset]

    def _starts_line(self, offset: int) -> bool:
        return not self._before(offset).strip()

    def _margin(self, offset: int) -> str:
        return re.sub(r"[^\t]", " ", self._before(offset))
