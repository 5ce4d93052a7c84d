"""From text to trees of nodes, within the limits. Aliases are counted, never expanded."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from kvconform.llm_args.operator.findings import (
    MAX_DEPTH,
    MAX_VALUES,
    FileError,
    NoVerdictError,
    TemplateError,
    excerpt,
)
from kvconform.llm_args.operator.kinds import template_in
from kvconform.llm_args.operator.nodes import Alias, Entry, Mapping, Node, Scalar, Sequence, resolve
from kvconform.llm_args.operator.scalars import placeholder_in
from kvconform.llm_args.operator.sizing import refuse_oversized, too_deep, too_many_values
from kvconform.llm_args.operator.sources import Source

_CHARACTERS_PER_VALUE = 100
_COLON = re.compile(r"[ \t]*:")
_USUAL_CAUSES = {
    r"(^ *|:)\xa0": "this line has a no-break space (U+00A0). Replace it with a plain space.",
    r"^ *```": "this line is a Markdown code fence. Remove it.",
    r"(^|[ \t])(//|/\*)": "neither YAML nor JSON has // or /* comments. Remove this one.",
    r"^(<{7}|={7}|>{7})": "this line marks a merge conflict. Resolve it.",
}


class Budget:
    """Values seen so far in a file, with its aliases and the YAML in its strings expanded."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, values: int, source: Source, offset: int) -> None:
        self.spent += values
        if self.spent > MAX_VALUES:
            raise too_many_values(source.file_line(offset))


class _Scanner(Scanner):
    def scan_block_scalar_indentation(self) -> tuple[list[str], int, Any]:
        """Skip the blank lines that open a block scalar, and find its indentation.

        ruamel.yaml refuses a first blank line that has fewer spaces than the text. YAML allows it,
        and so does the server's loader.
        """
        line_breaks = []
        indentation = 0
        end_mark = self.reader.get_mark()
        while self.reader.peek() in " \r\n\x85\u2028\u2029":
            if self.reader.peek() == " ":
                self.reader.forward()
                indentation = max(indentation, self.reader.column)
            else:
                line_breaks.append(self.scan_line_break())
                end_mark = self.reader.get_mark()
        return line_breaks, indentation, end_mark


def parse(source: Source, budget: Budget, depth: int = 0) -> list[Node]:
    """The root of each document. `depth` is how deep the text itself lies in the file."""
    refuse_oversized(source, budget.spent)
    reader = YAML(typ="safe", pure=True)
    reader.Scanner = _Scanner
    reader.version = (1, 1)
    try:
        return _Builder(source, budget, reader.parse(source.text)).documents(depth)
    except MarkedYAMLError as error:
        raise _syntax_error(source, error) from None
    except ReaderError as error:
        raise FileError(
            f"YAML does not allow the character U+{error.character:04X}. Remove it.",
            source.file_line(error.position),
        ) from None
    except (AssertionError, OverflowError, ValueError) as error:
        # How ruamel.yaml refuses an unknown %YAML version, or an escape beyond Unicode.
        raise FileError(f"Not valid YAML: {error}.", source.file_line(0)) from None


def _syntax_error(source: Source, error: MarkedYAMLError) -> FileError:
    if template := template_in(source.text):
        kind, tag = template
        message = f"This is {kind}, which is not YAML until it is rendered. Check its output."
        return TemplateError(message, source.file_line(tag))
    marks = [mark.index for mark in (error.problem_mark, error.context_mark) if mark]
    offset = marks[0] if marks else 0
    # The parser often notices a fault a line or two late.
    start = source.line_start(offset)
    for _ in range(2):
        start = source.line_start(len(source.text[:start].rstrip()))
    if source.text[offset : offset + 1] == "\t":
        return FileError(
            "YAML does not allow a tab here. Replace it with spaces.", source.file_line(offset)
        )
    for pattern, cause in _USUAL_CAUSES.items():
        if found := re.compile(pattern, re.M).search(source.text, start, source.line_end(offset)):
            return FileError(f"Not valid YAML: {cause}", source.file_line(found.start()))
    line = source.text[source.line_start(offset) : source.line_end(offset)]
    if (placeholder := placeholder_in(line)) and placeholder.startswith("{{"):
        message = f"This is a template: {placeholder} is unexpanded. Check the rendered file."
        return TemplateError(message, source.file_line(offset))
    if placeholder:
        message = f"Not valid YAML while {placeholder} is unexpanded. Check the rendered file."
    else:
        message = f"Not valid YAML: {error.problem or error.context}"
        if error.context and len(marks) == 2:
            message += f", {error.context} that starts on line {source.file_line(marks[1])}"
        message += "."
    return FileError(message, source.file_line(offset))


class _Anchored(NamedTuple):
    node: Node
    values: int
    height: int


class _Builder:
    def __init__(self, source: Source, budget: Budget, stream: Iterator[Any]) -> None:
        self.source = source
        self.budget = budget
        self.stream = stream
        self.anchors: dict[str, _Anchored | None] = {}  # None until the node is complete
        self.deepest = 0

    def documents(self, depth: int) -> list[Node]:
        roots = []
        for event in self.stream:
            if isinstance(event, events.DocumentStartEvent):
                self.anchors.clear()
                roots.append(self._node(next(self.stream), depth))
        return roots

    def _node(self, event: Any, depth: int) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, start, end, depth)
        spent, outer_deepest, self.deepest = self.budget.spent, self.deepest, depth
        self._count(1 + (end - start) // _CHARACTERS_PER_VALUE, depth, start)
        if event.anchor:
            self.anchors[event.anchor] = None
        node: Node
        if isinstance(event, events.ScalarEvent):
            node = Scalar(start, end, event.value, event.style or "", event.tag)
        else:
            node = self._collection(event, depth)
        if event.anchor:
            size = self.budget.spent - spent
            self.anchors[event.anchor] = _Anchored(node, size, self.deepest - depth)
        self.deepest = max(self.deepest, outer_deepest)
        return node

    def _count(self, values: int, depth: int, offset: int) -> None:
        self.budget.spend(values, self.source, offset)
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise too_deep(self.source.file_line(offset))

    def _alias(self, name: str, start: int, end: int, depth: int) -> Alias:
        anchored = self.anchors.get(name)
        if anchored is None:
            line, shown = self.source.file_line(start), excerpt(name)
            if name in self.anchors:
                raise NoVerdictError(f"The alias *{shown} is inside its own anchor.", line)
            raise FileError(f"The alias *{shown} has no anchor &{shown} before it.", line)
        self._count(anchored.values, depth + anchored.height, start)
        return Alias(start, end, anchored.node)

    def _collection(self, opening: Any, depth: int) -> Node:
        children: list[Node] = []
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            child = self._node(event, depth + 1)
            if child.start == child.end and children:
                # The parser places a missing value at the next token, which may be lines away.
                colon = _COLON.match(self.source.text, children[-1].end)
                child.start = child.end = colon.end() if colon else children[-1].end
            children.append(child)
        start, flow = opening.start_mark.index, bool(opening.flow_style)
        end = event.end_mark.index if flow or not children else children[-1].end
        if isinstance(opening, events.SequenceStartEvent):
            return Sequence(start, end, children)
        pairs = zip(children[::2], children[1::2], strict=True)
        entries = [Entry(self._name(key), key, value) for key, value in pairs]
        merges = [entry for entry in reversed(entries) if entry.is_merge]
        return Mapping(start, end, flow, entries, [b for m in merges for b in self._bases(m)])

    def _name(self, key: Node) -> str:
        key = resolve(key)
        return key.text if isinstance(key, Scalar) else self.source.text[key.start : key.end]

    def _bases(self, merge: Entry) -> Iterator[Mapping]:
        value = resolve(merge.value)
        for item in value.items if isinstance(value, Sequence) else [value]:
            if not isinstance(base := resolve(item), Mapping):
                raise FileError(
                    "The merge key << takes a mapping or a list of mappings.",
                    self.source.file_line(merge.key.start),
                )
            yield base
