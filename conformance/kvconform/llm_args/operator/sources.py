"""A text that holds YAML: a file, or a string inside another such text."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvconform.llm_args.operator.nodes import Scalar

LINE_END = re.compile(r"\r\n|\r|\n")
_PROPERTIES = re.compile(r"([&!]\S*\s+(#.*\s+)*)*")
_BLANKS = " \t\n"
_ESCAPES = dict(zip("0abtnvfreN_LP", "\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029", strict=True))
_SPELLINGS = {
    '"': r"\\(\r\n|\r|\n)[ \t]*|\\x..|\\u.{4}|\\U.{8}|\\.|\r\n|.",
    "'": r"''|\r\n|.",
}


@dataclass(frozen=True, order=True)
class Edit:
    start: int
    end: int
    text: str = ""  # with "\n" for a line end, whatever the file uses


class Source:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in LINE_END.finditer(self.text))]

    def line_start(self, offset: int) -> int:
        return self._line_starts[bisect.bisect_right(self._line_starts, offset) - 1]

    def line_end(self, offset: int) -> int:
        found = LINE_END.search(self.text, offset)
        return found.start() if found else len(self.text)

    def file_line(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def file_edit(self, edit: Edit) -> Edit:
        """The edit of the file that has the effect of `edit` on this text."""
        nearest = LINE_END.search(self.text, edit.start) or LINE_END.search(self.text)
        return Edit(edit.start, edit.end, edit.text.replace("\n", nearest[0] if nearest else "\n"))


class _Spelling(NamedTuple):
    character: str
    start: int
    end: int


class StringSource(Source):
    """Offsets here are traced to the parent's text through quotes, escapes and indentation."""

    def __init__(self, parent: Source, scalar: Scalar) -> None:
        super().__init__(scalar.text)
        self._parent = parent
        self._scalar = scalar

    def file_line(self, offset: int) -> int:
        return self._parent.file_line(self._offsets[min(offset, len(self.text))])

    def file_edit(self, edit: Edit) -> Edit:
        start, end = self._offsets[edit.start], self._offsets[edit.end]
        if self._scalar.style == '"':
            text = edit.text.replace("\\", "\\\\").replace('"', '\\"')
            text = text.replace("\n", "\\r\\n" if "\r\n" in self.text else "\\n")
            before = self._parent.text[self._parent.line_start(start) : start]
            if text.startswith(" ") and not before.strip():
                text = "\\" + text  # or it would pass for indentation
        elif self._scalar.style == "'":
            text = edit.text.replace("'", "''")
        else:
            text = edit.text.replace("\n", "\n" + self._margin())
        return self._parent.file_edit(Edit(start, end, text))

    def _margin(self) -> str:
        first = self._offsets[len(self.text) - len(self.text.lstrip("\n"))]
        return " " * (first - self._parent.line_start(first))

    def _spellings(self) -> Iterator[_Spelling]:
        raw, style = self._parent.text, self._scalar.style
        properties = _PROPERTIES.match(raw, self._scalar.start)
        start, end = properties.end() if properties else self._scalar.start, self._scalar.end
        if style in ("'", '"'):
            start, end = start + 1, end - 1
        elif style:
            start = self._parent.line_end(start)
        for found in re.compile(_SPELLINGS.get(style, r"\r\n|."), re.S).finditer(raw, start, end):
            if character := _unescape(found[0]):
                yield _Spelling(character, *found.span())

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each character, and the end, lies in the parent.

        Only blanks are ever dropped or folded, so the other characters pair up in order.
        """
        offsets: list[int] = []
        blanks: list[_Spelling] = []
        end = self._scalar.start
        for spelling in self._spellings():
            if spelling.character in _BLANKS:
                blanks.append(spelling)
                continue
            index = self.text.find(spelling.character, len(offsets))
            if index >= 0:
                offsets += _align(self.text[len(offsets) : index], blanks, spelling.start)
                offsets.append(spelling.start)
                blanks, end = [], spelling.end
        trailing = [blank.start for blank in blanks] + [blanks[-1].end if blanks else end]
        missing = len(self.text) + 1 - len(offsets)
        return offsets + (trailing + trailing[-1:] * missing)[:missing]


def _unescape(spelt: str) -> str:
    if spelt[0] in "\r\n":
        return "\n"
    if spelt[0] != "\\" or len(spelt) == 1:
        return spelt[0]
    if spelt[1] in "xuU":
        return chr(int(spelt[2:], 16))
    return "" if spelt[1] in "\r\n" else _ESCAPES.get(spelt[1], spelt[1])


def _align(kept: str, blanks: list[_Spelling], following: int) -> list[int]:
    """The offset in the parent of each blank in `kept`. `following` is that of the next character.

    They are paired from the right, because a scalar drops the left part of its indentation.
    """
    offsets = []
    for character in reversed(kept):
        while blanks:
            blank = blanks.pop()
            following = blank.start
            if blank.character in (character, "\n"):
                break
        offsets.append(following)
    return offsets[::-1]
