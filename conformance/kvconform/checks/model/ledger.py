"""Every block that has been committed: which pages may be cached, and which must be."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.checks.allowances import Allowance
from kvconform.driver.rules import Rule
from kvconform.protocol import Scope

Mask = NDArray[np.bool_]


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    for index, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours != theirs:
            return index
    return min(len(left), len(right))


@dataclass(eq=False)
class Block:
    """The token keys of one block, whole or partial, after those of all its ancestors."""

    keys: tuple[int, ...]
    parent: Block | None = None
    index: int = -1
    children: dict[int, dict[tuple[int, ...], Block]] = field(default_factory=dict)
    """By their first key, and then by all."""

    def relatives(self, keys: Sequence[int]) -> list[Block]:
        """The children that begin with these keys."""
        alike = self.children.get(keys[0], {}).values()
        return [child for child in alike if child.keys[: len(keys)] == tuple(keys)]

    @property
    def is_longest(self) -> bool:
        """Whether no sibling goes on from it, whose page would serve it too."""
        return not self.parent or len(self.parent.relatives(self.keys)) == 1

    def ancestors(self) -> Iterator[Block]:
        block = self
        while block.parent and block.parent.parent:
            yield (block := block.parent)

    def siblings(self) -> list[Block]:
        """Those that begin as it does, itself included. A manager may keep one page for them."""
        return self.parent.relatives(self.keys[:1]) if self.parent else []


class Page(NamedTuple):
    block: Block
    group: int


class Ledger:
    def __init__(self, block: int, rules: Sequence[Rule]) -> None:
        self._block = block
        self._rules = rules
        self._roots: dict[Scope, Block] = {}
        self.may_hit: set[Page] = set()
        """The pages that have been committed, and not freed by a rule of the spec."""
        self.gone: set[Page] = set()
        """Those of them whose every copy has been seen to be overwritten."""
        self.must_hit: dict[Page, str] = {}
        """The pages that a manager must have, each with the clause that says so."""
        self.committed_by: dict[Block, tuple[str, int]] = {}
        """The request that last made each block required, and the step."""
        self.excused: dict[Page, Allowance] = {}
        """The pages that it need not have after all."""
        self.freed: set[Page] = set()
        """The pages that the release of a conversation's record has ever freed."""
        self.listed: set[Page] = set()
        """The pages that a live record lists."""

    def chain(self, scope: Scope, keys: Sequence[int], known: Sequence[Block] = ()) -> list[Block]:
        """The blocks of these keys, entered if they are new. `known` are the leading ones."""
        blocks = list(known)
        parent = blocks[-1] if blocks else self._roots.setdefault(scope, Block(()))
        for start in range(len(blocks) * self._block, len(keys), self._block):
            piece = tuple(keys[start : start + self._block])
            alike = parent.children.setdefault(piece[0], {})
            if piece not in alike:
                alike[piece] = Block(piece, parent, len(blocks))
            blocks.append(parent := alike[piece])
        return blocks

    def pages(self, blocks: Iterable[Block]) -> list[Page]:
        return [Page(block, group) for block in blocks for group in range(len(self._rules))]

    def is_required(self, page: Page) -> bool:
        return page in self.must_hit and page not in self.excused

    def is_expected(self, page: Page) -> bool:
        """Whether it is required, or its loss may at least be an advisory."""
        return page in self.must_hit and (page not in self.excused or self.excused[page].blame > 0)

    def is_excused_by(self, page: Page, allowance: Allowance) -> bool:
        """By that one, or by one that blames the manager no more."""
        return page in self.excused and self.excused[page].blame <= allowance.blame

    def evict(self, pages: Iterable[Page]) -> None:
        for page in self._with_dependents(pages):
            self.must_hit.pop(page, None)

    def excuse(self, pages: Iterable[Page], allowance: Allowance) -> None:
        for page in self._with_dependents(pages):
            self.excuse_alone(page, allowance)

    def excuse_alone(self, page: Page, allowance: Allowance) -> None:
        if not self.is_excused_by(page, allowance):
            self.excused[page] = allowance

    def clear(self, lora_id: int | None) -> None:
        """Nothing is required any more. Given a LoRA id, the pages of other scopes may stay."""
        self._roots = {s: r for s, r in self._roots.items() if lora_id not in (None, s.lora_id)}
        for pages in self.must_hit, self.excused, self.listed:
            pages.clear()

    def parents(self, scope: Scope, keys: Sequence[int]) -> Iterator[Block]:
        """For each block of a lookup, as far as it is known, the block before it."""
        parent = self._roots.get(scope)
        for start in range(0, len(keys), self._block):
            if parent is None:
                return
            yield parent
            piece = tuple(keys[start : start + self._block])
            parent = parent.children.get(piece[0], {}).get(piece)

    def presence(self, scope: Scope, keys: Sequence[int]) -> Mask:
        """By bound, group and position, whether a page has it.

        The bounds are: committed, not gone, required but for allowances, and required.
        """
        present = np.zeros((4, len(self._rules), len(keys)), np.bool_)
        for index, parent in enumerate(self.parents(scope, keys)):
            start = index * self._block
            piece = tuple(keys[start : start + self._block])
            for child in parent.children.get(piece[0], {}).values():
                shared = len(piece) if child.keys == piece else common_length(child.keys, piece)
                for group, rule in enumerate(self._rules):
                    if (page := (child, group)) not in self.may_hit:
                        continue
                    # A state stands for the exact end of its block's keys.
                    cells = slice(start + (len(child.keys) - 1) * rule.is_state, start + shared)
                    present[: 1 if page in self.gone else 2, group, cells] = True
                    if page in self.must_hit:
                        present[2 : 3 if page in self.excused else 4, group, cells] = True
        return present

    def resumable(self, present: Mask) -> Mask:
        """By bound and length, whether every group has all the positions that it would read."""
        lengths = np.arange(present.shape[2] + 1)
        missing_before = np.zeros((len(self._rules), len(present), len(lengths)), np.int64)
        np.cumsum(~present.swapaxes(0, 1), axis=2, out=missing_before[:, :, 1:])
        for rule, missing in zip(self._rules, missing_before, strict=True):
            if not rule.keeps_all:
                before_window = missing[:, np.maximum(0, lengths - rule.recent)]
                missing += missing[:, np.minimum(lengths, rule.sinks)] - before_window
        return np.asarray(~missing_before.any(axis=0))

    def _with_dependents(self, pages: Iterable[Page]) -> Collection[Page]:
        """No hit passes a block without its full-attention and sink pages, and none ends in a
        partial block that lacks any page. A manager may drop whatever is then of no use."""
        found, seen = set(pages), set()
        cut: list[Block] = []
        if not any(rule.is_state for rule in self._rules):
            # A block's page also serves the partial blocks with which it begins.
            for block in {block for block, _ in found}:
                shorter = (b for b in block.siblings() if len(b.keys) < len(block.keys))
                cut += [b for b in shorter if b.keys == block.keys[: len(b.keys)]]
        for block, group in found:
            rule = self._rules[group]
            is_permanent = rule.keeps_all or block.index * self._block < rule.sinks
            if is_permanent or len(block.keys) < self._block:
                cut.append(block)
        while cut:
            if (block := cut.pop()) not in seen:
                seen.add(block)
                cut += [child for alike in block.children.values() for child in alike.values()]
        return found.union(self.pages(seen))
