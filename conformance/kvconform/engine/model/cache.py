"""Follows the requests, and keeps the ledger of what may and must be cached."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations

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
        self.leaving: list[Seq] = []
        """Released requests whose pages a transfer still holds."""

    def started(self, seq: Seq, local_hit: int) -> None:
        block = self.settings.block
        whole, offset = divmod(local_hit, block)
        blocks = self.ledger.chain(seq.scope, seq.words[: whole * block])
        held = {Page(b, g): i for i, b in enumerate(blocks) for g in range(len(self.rules))}
        self.live[seq] = Holdings(blocks, held, whole * block, whole * block)
        if offset and not self.settings.copies:
            taken = self.ledger.chain(seq.scope, seq.words[:local_hit], blocks)[-1]
            self.forgive(Page(taken, group) for group in range(len(self.rules)))
        copies = bool(offset) + any(rule.is_state for rule in self.rules)
        self.allocated(copies + self.settings.traits.spare_pages)

    def restarted(self, seq: Seq) -> None:
        """It is looked up again unseen, and so may take over any block of its prompt."""
        if self.settings.partial and not self.settings.copies:
            blocks = self.ledger.chain(seq.scope, seq.words[:-1])
            self.forgive(Page(block, group) for block in blocks for group in range(len(self.rules)))

    def reserved(self, seq: Seq, span: range) -> None:
        block = self.settings.block
        self.allocated(blocks_for(span.stop, block) - blocks_for(span.start, block))
        if seq.first_step is None:
            self._allow_eviction()  # The copies counted at its admission may be made only now.
        self._commit(seq, commits.on_reserved(self.settings, seq))

    def reverted(self, seq: Seq) -> None:
        """What only the reverted reservation had allowed is allowed no more."""
        holdings, whole = self.live[seq], seq.reserved // self.settings.block
        if holdings.allowed_up_to > seq.reserved:
            others = {b for other, its in self.live.items() if other is not seq for b in its.blocks}
            unrun = [page for page, index in holdings.held.items() if index >= whole]
            for page in unrun:
                del holdings.held[page]
            self.ledger.allowed -= {page for page in unrun if page.block not in others}
            holdings.allowed_up_to = whole * self.settings.block

    def loading(self, span: range) -> None:
        """These positions come from a store or a lower tier, and need pages."""
        self.allocated(blocks_for(len(span), self.settings.block))

    def suspended(self, seq: Seq) -> None:
        self.loading(range(seq.position))
        if self.budget.overflows_below(blocks_for(seq.position, self.settings.block)):
            self._forgive_unheld()

    def allow(self, seq: Seq, span: range) -> None:
        """Allow hits on the whole blocks of a span that a request loads or is about to compute."""
        if self.settings.reuse:
            blocks = self.ledger.chain(seq.scope, seq.words[: span.stop])
            fresh = blocks[span.start // self.settings.block : span.stop // self.settings.block]
            self.ledger.allowed.update(Page(b, g) for b in fresh for g in range(len(self.rules)))

    def computed(self, seq: Seq) -> None:
        self._commit(seq, commits.on_computed(self.settings, seq))

    def released(self, seq: Seq, reason: Reason) -> None:
        if seq in self.live:
            self._commit(seq, commits.on_released(self.settings, seq, reason))
            del self.live[seq]
            if reason == "preempted" and not self.settings.traits.keeps_preempted:
                blocks = self.ledger.chain(seq.scope, seq.words[: seq.position])
                pages = {Page(block, group) for block in blocks for group in range(len(self.rules))}
                for page in pages - self.surely_held():
                    self.ledger.owed.pop(page, None)

    def allocated(self, pages: int) -> None:
        """Once the pool has been short, any allocation may evict all that no request holds."""
        self.budget.spend(pages)
        if pages:
            self._allow_eviction()

    def _allow_eviction(self) -> None:
        if self.budget.may_have_evicted:
            self._forgive_unheld()

    def _forgive_unheld(self) -> None:
        if self.ledger.owed:
            held = self.surely_held()
            self.ledger.owed = {p: why for p, why in self.ledger.owed.items() if p in held}

    def ran_short(self) -> None:
        self.allocated(self.budget.capacity + 1)

    def reset(self) -> None:
        self.ledger.allowed.clear()
        self.ledger.owed.clear()

    def forgive(self, pages: Iterable[Page]) -> None:
        """These pages are no longer owed, nor any that a manager may have merged with them."""
        for block, group in pages:
            for relative in block.parent.relatives(block.words[:1]) if block.parent else ():
                self.ledger.owed.pop(Page(relative, group), None)

    def surely_held(self) -> set[Page]:
        held: set[Page] = set()
        for seq, holdings in self.live.items():
            # A state is copied out of the cache and into it, so no request need hold one.
            needed = [
                () if rule.is_state else rule.blocks_read(seq.position, self.settings.block)
                for rule in self.rules
            ]
            # A reply may be committed as late as its release, after another's copy of its blocks.
            committed = max(seq.prompt_length, seq.hit or 0) // self.settings.block
            held.update(
                page
                for page, i in holdings.held.items()
                if i < committed and i in needed[page.group]
            )
        return held

    def _commit(self, seq: Seq, made: Iterable[Commit]) -> None:
        for commit in made if self.settings.reuse else ():
            self._enter(seq, commit)

    def _enter(self, seq: Seq, commit: Commit) -> None:
        holdings, size = self.live[seq], self.settings.block
        done = holdings.owed_up_to if commit.owed_by else holdings.allowed_up_to
        if commit.length <= done:
            return
        whole, offset = divmod(commit.length, size)
        if commit.owed_by and (offset or commit.has_state):
            self.allocated(1)  # A partial block, or a state, may be copied.
        blocks = self.ledger.chain(seq.scope, seq.words[: commit.length], holdings.blocks[:whole])
        holdings.blocks[:whole] = blocks[:whole]
        for group, rule in enumerate(self.rules):
            allowed, owed = self._kept(seq, commit, rule, range(done // size, len(blocks)))
            for index in allowed:
                page = Page(blocks[index], group)
                if page not in self.ledger.allowed and index < whole and index in owed:
                    holdings.held[page] = index
                self.ledger.allowed.add(page)
                if commit.owed_by and index in owed:
                    self.ledger.owed.setdefault(page, commit.owed_by)
            if rule.is_state and allowed:
                self._keep_latest_state(blocks[-1], group)
        holdings.allowed_up_to = max(holdings.allowed_up_to, commit.length)
        if commit.owed_by:
            holdings.owed_up_to = commit.length

    def _kept(
        self, seq: Seq, commit: Commit, rule: Rule, blocks: range
    ) -> tuple[Collection[int], Collection[int]]:
        """Which of a commit's blocks may have a page in a group, and which must."""
        size = self.settings.block
        if rule.keeps_all:
            return blocks, blocks
        if rule.is_state:
            last = blocks[-1:] if commit.has_state else ()
            return last, () if self.budget.has_been_short else last
        if commit.windows == "last":
            needed = rule.blocks_read(commit.length, size)
            # An identical prompt resumes one token earlier, and a manager may provide for it.
            return needed | rule.blocks_read(commit.length - 1, size), needed
        # A reply is owed only when it ends, by when its early window pages may have been evicted.
        is_late = commit.owed_by == "REUSE-6" and self.budget.may_have_evicted
        held_from = seq.position if is_late else seq.hit or 0
        skipped = range(blocks_for(rule.sinks, size), (held_from - rule.recent) // size)
        return blocks, set(blocks).difference(skipped) if commit.windows == "all" else ()

    def _keep_latest_state(self, block: Block, group: int) -> None:
        """Upstream has room for one snapshot in each block, and keeps the latest."""
        relatives = block.parent.relatives(block.words[:1]) if block.parent else []
        snapshots = [other for other in relatives if Page(other, group) in self.ledger.allowed]
        for earlier, later in permutations(snapshots, 2):
            if later.words[: len(earlier.words)] == earlier.words:
                self.ledger.owed.pop(Page(earlier, group), None)
