"""Every block that has been committed: which pages may be cached, and which must be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.checks.allowances import Allowance
from kvconform.driver.rules import Rule
from kvconform.protocol import Scope

Mask = NDArray[np.bool_]

COMMITTED, EXPECTED, REQUIRED = range(3)
"""How firmly a page is cached. A committed one may be. An expected one must be, unless an allowance
excuses it. A required one must be, and has no excuse."""


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    for index, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours != theirs:
            return index
    return min(len(left), len(right))


@dataclass(eq=False)
class Block:
    """A node of the ledger's trie. It has the token keys of one block, whole or partial."""

    keys: tuple[int, ...]
    parent: Block | None = None
    index: int = -1
    children: dict[int, dict[tuple[int, ...], Block]] = field(default_factory=dict)
    """The blocks that follow this one, by their first key and then by all their keys."""
    pages: tuple[Page, ...] = ()
    """The block's page in each group."""

    def children_with_prefix(self, keys: Sequence[int]) -> list[Block]:
        alike = self.children.get(keys[0], {}).values()
        return [child for child in alike if child.keys[: len(keys)] == tuple(keys)]

    @property
    def is_longest(self) -> bool:
        """Whether no sibling extends this block's keys. Such a sibling's page would serve both."""
        return not self.parent or len(self.parent.children_with_prefix(self.keys)) == 1

    def ancestors(self) -> Iterator[Block]:
        block = self
        while block.parent and block.parent.parent:
            block = block.parent
            yield block

    def similar_siblings(self) -> list[Block]:
        """This block, and its siblings with the same first key. They may share one page."""
        return self.parent.children_with_prefix(self.keys[:1]) if self.parent else []


class Page(NamedTuple):
    block: Block
    group: int


class Ledger:
    def __init__(self, block: int, rules: Sequence[Rule]) -> None:
        self._block = block
        self.rules = rules
        self._roots: dict[Scope, Block] = {}
        self.may_hit: set[Page] = set()
        """The pages that have been committed, and not freed by a rule of the spec."""
        self.fingerprints: dict[Page, int] = {}
        """The fingerprint of each page's last token, by which it is known on a manager's list."""
        self.must_hit: dict[Page, str] = {}
        """The pages that a manager must have, each with the clause that says so."""
        self.committed_by: dict[Block, tuple[str, int]] = {}
        """The request that last made each block required, and the step."""
        self.next_keys: dict[Page, set[int]] = defaultdict(set)
        """With a draft model, the token keys that have followed each required page."""
        self.excused: dict[Page, Allowance] = {}
        """The pages of `must_hit` whose absence an allowance excuses."""
        self.maybe_evicted: set[Page] = set()
        """The pages that an allocation may have evicted, until a hit or a list shows them."""
        self.lost: dict[Page, str] = {}
        """The required pages that a list has lacked for no valid reason, and since when."""
        self.freed: set[Page] = set()
        """The pages that the release of a conversation's record has ever freed."""
        self.retained: set[Page] = set()
        """The pages that the record of a conversation's turn retains."""

    def chain(self, scope: Scope, keys: Sequence[int], known: Sequence[Block] = ()) -> list[Block]:
        """The blocks of these keys, entered if they are new. `known` are the leading ones."""
        blocks = list(known)
        parent = blocks[-1] if blocks else self._roots.setdefault(scope, Block(()))
        for start in range(len(blocks) * self._block, len(keys), self._block):
            piece = tuple(keys[start : start + self._block])
            alike = parent.children.setdefault(piece[0], {})
            if piece not in alike:
                alike[piece] = block = Block(piece, parent, len(blocks))
                block.pages = tuple(Page(block, group) for group in range(len(self.rules)))
            parent = alike[piece]
            blocks.append(parent)
        return blocks

    def pages(self, blocks: Iterable[Block]) -> list[Page]:
        return [page for block in blocks for page in block.pages]

    def is_required(self, page: Page) -> bool:
        return page in self.must_hit and not (page in self.excused or page in self.maybe_evicted)

    def is_needed_by_longer_hits(self, page: Page) -> bool:
        """Whether every hit past the page's block needs the page, as in full attention or sinks."""
        rule = self.rules[page.group]
        return rule.keeps_all or page.block.index * self._block < rule.sinks

    def excuse_of(self, page: Page) -> Allowance | None:
        if page in self.maybe_evicted:
            return Allowance.UNSEEN_EVICTION
        return self.excused.get(page)

    def evict(self, pages: Iterable[Page]) -> None:
        for page in self._with_dependents(pages):
            self.must_hit.pop(page, None)
            self.maybe_evicted.discard(page)
            self.lost.pop(page, None)

    def note_possible_eviction(self, pages: Iterable[Page]) -> None:
        new = {page for page in pages if page not in self.maybe_evicted and page not in self.lost}
        self.maybe_evicted.update(self._with_dependents(new))

    def excuse(self, pages: Iterable[Page], allowance: Allowance) -> None:
        for page in self._with_dependents(pages):
            self.excuse_alone(page, allowance)

    def excuse_alone(self, page: Page, allowance: Allowance) -> None:
        """Excuse this page and not its dependents. It keeps an earlier excuse, unless that is a
        needless eviction, for which the manager would get an advisory."""
        if self.excused.get(page, Allowance.NEEDLESS_EVICTION) is Allowance.NEEDLESS_EVICTION:
            self.excused[page] = allowance

    def clear(self, lora_id: int | None) -> None:
        """Require no page, and forget all blocks or, given a LoRA id, those of its scopes."""
        for scope in list(self._roots):
            if lora_id is None or scope.lora_id == lora_id:
                del self._roots[scope]
        for pages in self.must_hit, self.excused, self.maybe_evicted, self.lost, self.retained:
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
        """Whether a page covers each position of a lookup: by firmness, group and position."""
        present = np.zeros((3, len(self.rules), len(keys)), np.bool_)
        for index, parent in enumerate(self.parents(scope, keys)):
            start = index * self._block
            piece = tuple(keys[start : start + self._block])
            for child in parent.children.get(piece[0], {}).values():
                shared = len(piece) if child.keys == piece else common_length(child.keys, piece)
                for page, rule in zip(child.pages, self.rules, strict=True):
                    if page not in self.may_hit:
                        continue
                    first, stop = start, start + shared
                    if rule.is_state:  # It serves only a lookup that matches all of its keys.
                        if shared < len(child.keys):
                            continue
                        first = stop - 1
                    present[: self._firmness(page) + 1, page.group, first:stop] = True
        return present

    def _firmness(self, page: Page) -> int:
        if page not in self.must_hit:
            return COMMITTED
        return REQUIRED if self.is_required(page) else EXPECTED

    def resumable(self, present: Mask) -> Mask:
        """Given a `presence`, the lengths at which no group lacks a position that it would read.

        The result is a mask by firmness and length.
        """
        levels, _, positions = present.shape
        lengths = np.arange(positions + 1)
        resumable = np.ones((levels, len(lengths)), np.bool_)
        for group, rule in enumerate(self.rules):
            # At index n, how many of the positions [0, n) are missing.
            missing = np.zeros(resumable.shape, np.int64)
            np.cumsum(~present[:, group], axis=1, out=missing[:, 1:])
            if not rule.keeps_all:
                in_sinks = missing[:, np.minimum(lengths, rule.sinks)]
                in_window = missing - missing[:, np.maximum(0, lengths - rule.recent)]
                missing = in_sinks + in_window
            resumable &= missing == 0
        return resumable

    def _with_dependents(self, pages: Iterable[Page]) -> Collection[Page]:
        """These pages, and those that are of no use without them, which a manager may drop too.

        No hit passes a block without its full-attention and sink pages, and none ends in a partial
        block that lacks any page.
        """
        found, seen = set(pages), set()
        if not found:
            return found
        cut: list[Block] = []
        if not any(rule.is_state for rule in self.rules):
            # A block's page also serves the partial blocks with which it begins.
            for block in {block for block, _ in found}:
                shorter = (b for b in block.similar_siblings() if len(b.keys) < len(block.keys))
                cut += [b for b in shorter if b.keys == block.keys[: len(b.keys)]]
        for page in found:
            if self.is_needed_by_longer_hits(page) or len(page.block.keys) < self._block:
                cut.append(page.block)
        while cut:
            block = cut.pop()
            if block not in seen:
                seen.add(block)
                cut += [child for alike in block.children.values() for child in alike.values()]
        return found.union(self.pages(seen))
