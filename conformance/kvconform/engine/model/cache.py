"""Follows the requests, and keeps the ledger of what may and must be cached."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvconform.engine.config import Settings
from kvconform.engine.model import commits
from kvconform.engine.model.budget import Budget
from kvconform.engine.model.commits import Commit
from kvconform.engine.model.ledger import Block, Ledger, Page
from kvconform.engine.rules import Rule, blocks_for
from kvconform.engine.sequence import Seq
from kvconform.protocol import Layout, Reason


@dataclass
class Holdings:
    """What the model knows of one live request."""

    blocks: list[Block] = field(default_factory=list)
    """Its leading whole blocks, as far as they have been entered."""
    held: dict[Page, int] = field(default_factory=dict)
    """The cached pages that are surely its own, with their block index. Those of a prefix that
    another request committed first are not: a manager may keep either copy."""
    allowed_up_to: int = 0
    owed_up_to: int = 0


class CacheModel:
    def __init__(self, settings: Settings, layout: Layout, rules: Sequence[Rule]) -> None:
        self.settings = settings
        self.rules = rules
        self.budget = Budget(settings, layout, rules)
        self.ledger = Ledger(settings.block, rules)
        self.live: dict[Seq, Holdings] = {}

    def started(self, seq: Seq, local_hit: int) -> None:
        block = self.settings.block
        whole, offset = divmod(local_hit, block)
        blocks = self.ledger.chain(seq.scope, seq.words[: whole * block])
        held = {Page(b, g): i for i, b in enumerate(blocks) for g in range(len(self.rules))}
        self.live[seq] = Holdings(blocks, held, whole * block, whole * block)
        if offset and not self.settings.copies:
            taken = self.ledger.chain(seq.scope, seq.words[:local_hit], blocks)[-1]
            self.forgive(Page(taken, group) for group in range(len(self.rules)))
        loaded = blocks_for(seq.position, block) - blocks_for(local_hit, block)
        self.allocated(loaded + bool(offset) + self.settings.traits.spare_pages)

    def reserved(self, seq: Seq, span: range) -> None:
        block = self.settings.block
        self.allocated(blocks_for(span.stop, block) - blocks_for(span.start, block))
        self._commit(seq, commits.on_reserved(self.settings, seq))

    def foresee(self, seq: Seq, span: range) -> None:
        """Allow hits, within one reservation, on what another of its requests will compute."""
        if self.settings.traits.publishes == "reserved" and self.settings.reuse:
            blocks = self.ledger.chain(seq.scope, seq.words[: span.stop])
            fresh = blocks[span.start // self.settings.block : span.stop // self.settings.block]
            self.ledger.allowed.update(Page(b, g) for b in fresh for g in range(len(self.rules)))

    def computed(self, seq: Seq) -> None:
        self._commit(seq, commits.on_computed(self.settings, seq))

    def released(self, seq: Seq, reason: Reason) -> None:
        if seq in self.live:
            self._commit(seq, commits.on_released(self.settings, seq, reason))
            del self.live[seq]

    def allocated(self, pages: int) -> None:
        """Once the pool has been short, any allocation may evict all that no request holds."""
        self.budget.spend(pages)
        if pages and self.budget.has_been_short and self.ledger.owed:
            held = {page for seq in self.live for page in self._still_held(seq)}
            self.ledger.owed = {p: why for p, why in self.ledger.owed.items() if p in held}

    def ran_short(self) -> None:
        self.allocated(self.budget.room + 1)

    def forgive(self, pages: Iterable[Page]) -> None:
        """These pages are no longer owed, nor any that a manager may have merged with them."""
        for block, group in pages:
            for relative in block.parent.relatives(block.words[:1]) if block.parent else ():
                self.ledger.owed.pop(Page(relative, group), None)

    def _still_held(self, seq: Seq) -> Iterable[Page]:
        needed = [rule.blocks_read(seq.position, self.settings.block) for rule in self.rules]
        return (page for page, index in self.live[seq].held.items() if index in needed[page.group])

    def _commit(self, seq: Seq, made: Iterable[Commit]) -> None:
        for commit in made if self.settings.reuse else ():
            self._enter(seq, commit)

    def _enter(self, seq: Seq, commit: Commit) -> None:
        holdings, size = self.live[seq], self.settings.block
        done = holdings.owed_up_to if commit.owed_by else holdings.allowed_up_to
        if commit.length <= done:
            return
        whole, offset = divmod(commit.length, size)
        if offset and commit.owed_by:
            self.allocated(1)  # The partial block may be copied.
        blocks = self.ledger.chain(seq.scope, seq.words[: commit.length], holdings.blocks[:whole])
        holdings.blocks[:whole] = blocks[:whole]
        for index in range(done // size, len(blocks)):
            for group in range(len(self.rules)):
                page = Page(blocks[index], group)
                if page not in self.ledger.allowed and index < whole:
                    holdings.held[page] = index
                self.ledger.allowed.add(page)
                if commit.owed_by:
                    self.ledger.owed.setdefault(page, commit.owed_by)
        holdings.allowed_up_to = max(holdings.allowed_up_to, commit.length)
        if commit.owed_by:
            holdings.owed_up_to = commit.length
