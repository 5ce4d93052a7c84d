"""Applies mutmut's operators to every function, including the properties that mutmut skips."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import libcst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

from mutation.sources import Source, Statement

_CONTEXT_CHARACTERS = 24


@dataclass(frozen=True)
class Mutant:
    key: str
    """The function and the change, as in `tree.PrefixTree.insert: if known «< → <=» whole:`."""
    source: Source
    statement: Statement
    span: slice
    replacement: str

    @property
    def text(self) -> str:
        original = self.source.text
        return original[: self.span.start] + self.replacement + original[self.span.stop :]


def mutants_of(source: Source) -> Iterator[Mutant]:
    wrapper = MetadataWrapper(libcst.parse_module(source.text))
    positions = wrapper.resolve(WhitespaceInclusivePositionProvider)
    line_starts = [0, 0, *accumulate(map(len, source.text.splitlines(keepends=True)))]
    seen: Counter[str] = Counter()
    for node in _nodes(wrapper.module):
        if node not in positions:
            continue
        start, end = positions[node].start, positions[node].end
        if (statement := source.statement_at.get(start.line)) is None:
            continue
        span = slice(line_starts[start.line] + start.column, line_starts[end.line] + end.column)
        before = source.text[line_starts[start.line] : span.start]
        after = source.text[span.stop :].partition("\n")[0]
        for replacement in map(wrapper.module.code_for_node, _variants(node)):
            change = _describe(before + source.text[span] + after, before + replacement + after)
            marker = "raise: " if isinstance(statement.node, ast.Raise) else ""
            key = f"{statement.function}: {marker}{change}"
            seen[key] += 1
            key += f" #{seen[key]}" if seen[key] > 1 else ""
            yield Mutant(key, source, statement, span, replacement)


def _nodes(node: Any) -> Iterator[Any]:
    if not isinstance(node, libcst.Annotation | libcst.Decorator):
        yield node
        for child in node.children:
            yield from _nodes(child)


def _variants(node: Any) -> Iterator[Any]:
    for kind, _, operator in mutation_operators:
        if isinstance(node, kind):
            yield from operator(node)


def _common_length(left: list[str], right: list[str]) -> int:
    shorter = min(len(left), len(right))
    return next((index for index in range(shorter) if left[index] != right[index]), shorter)


def _describe(original: str, mutated: str) -> str:
    old, new = (re.findall(r"\w+|[<>=!]=|//|.", " ".join(t.split())) for t in (original, mutated))
    head = _common_length(old, new)
    tail = _common_length(old[head:][::-1], new[head:][::-1])
    removed, added = ("".join(words[head : len(words) - tail]) for words in (old, new))
    before, after = "".join(old[:head]), "".join(old[len(old) - tail :])
    return f"{before[-_CONTEXT_CHARACTERS:]}«{removed} → {added}»{after[:_CONTEXT_CHARACTERS]}"
