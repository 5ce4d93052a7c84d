"""Follows the requests, and keeps the ledger of what may and must be cached."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import permutations

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.checks.model import commits
from kvconform.checks.model.budget import Budget
from kvconform.checks.model.commits import Commit
from kvconform.checks.model.ledger import Block, Ledger, Page
from kvconform.driver import events
from kvconform.driver.rules import Rule, blocks_for
from kvconform.driver.state import Seq, State
from kvconform.protocol import Reason


@dataclass
class Holdings:
    """What the model knows of one live request."""

    blocks: list[Block] = field(default_factory=list)
    """Its leading whole blocks, as far as they have been entered."""
    held: dict[Page, int] = field(default_factory=dict)
    """The cached pages that are surely its own, with their block index. Those of a prefix that
    another request committed first are not: a manager may keep either copy."""
    may_hit_up_to: int = 0
    must_hit_up_to: int = 0


class CacheModel:
    def __init__(self, state: State) -> None:
        self.state, self.settings, self.rules = state, state.settings, state.rules
        self.allowances = Allowances()
        self.budget = Budget(state, self.allowances)
        self.ledger = Ledger(state.block, state.rules)
        self.live: dict[Seq, Holdings] = {}
        self.found_no_room: set[Seq] = set()
        self.overlaps: list[Seq] = []
        """The requests that arrived while their conversation had an active turn."""

    def observe(self, event: events.Change) -> None:
        size = self.settings.block
        match event:
            case events.LookedUp(seq, hit):
                self._started(seq, hit)
            case events.Scheduled(granted, loads):
                self._allocated(sum(blocks_for(len(span), size) for span in loads))
                if len(granted) > 1 and self.settings.traits.publishes == "reserved":
                    for seq, span in granted.items():
                        self._allow(seq, range(span.stop) if self.state.config.connector else span)
            case events.Skipping(seq, start) if start > seq.position:
                self._allocated(blocks_for(start - seq.position, size))
                self._allow(seq, range(start))
            case events.Granted(seq, span):
                self._allocated(blocks_for(span.stop, size) - blocks_for(span.start, size))
                # The copies that were counted at its admission may be made only now.
                self._allow_eviction(seq.first_step is None and self.budget.may_have_evicted)
                self._commit(seq, commits.on_reserved(self.settings, seq))
            case events.Reserved(waiting) if waiting and not self.budget.fits():
                self._allocated(self.budget.capacity + 1)
                self.found_no_room.update(waiting)
            case events.Denied(newcomer=seq) if not (seq and self.budget.can_never_fit(seq)):
                self._allocated(self.budget.capacity + 1)
            case events.Computed(seq) | events.Accepted(seq) if not seq.drafts:
                self._commit(seq, commits.on_computed(self.settings, seq))
            case events.LoadEnded(seq, span):
                self._allow(seq, range(span.stop))
            case events.Reverted(granted):
                for seq in granted:
                    self._reverted(seq)
            case events.Suspended(seq):
                self._allocated(pages := blocks_for(seq.position, size))
                self._allow_eviction(self.budget.overflows_below(pages), Allowance.FULL_LOWER_TIER)
            case events.Requeueing(seq, after_failed_load):
                self._released(seq, "preempted")
                # It is looked up again unseen, and so may take over any block of its prompt.
                if after_failed_load and self.settings.partial and not self.settings.copies:
                    self.waive(self._pages(seq, len(seq.tokens) - 1), Allowance.TAKEOVER)
            case events.Released(seq, reason):
                self._released(seq, reason)
            case events.Emptied():
                self.ledger.may_hit.clear()
                self.ledger.must_hit.clear()

    def waive(self, pages: Iterable[Page], allowance: Allowance | None = None) -> None:
        """These pages are no longer required, nor any that a manager may have merged with them."""
        for block, group in pages:
            for relative in block.parent.relatives(block.keys[:1]) if block.parent else ():
                if self.ledger.must_hit.pop(Page(relative, group), None) and allowance:
                    self.allowances.grant(allowance)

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

    def _pages(self, seq: Seq, length: int, first: int = 0) -> list[Page]:
        blocks = self.ledger.chain(seq.scope, seq.keys[:length])[first:]
        return [Page(block, group) for block in blocks for group in range(len(self.rules))]

    def _started(self, seq: Seq, local_hit: int) -> None:
        whole, offset = divmod(local_hit, self.settings.block)
        blocks = self.ledger.chain(seq.scope, seq.keys[: local_hit - offset])
        held = {Page(b, g): i for i, b in enumerate(blocks) for g in range(len(self.rules))}
        self.live[seq] = Holdings(blocks, held, local_hit - offset, local_hit - offset)
        if offset and not self.settings.copies:
            self.waive(self._pages(seq, local_hit, whole), Allowance.TAKEOVER)
        copies = bool(offset) + self.state.config.has_state
        self._allocated(copies + self.settings.traits.spare_pages)

    def _reverted(self, seq: Seq) -> None:
        """What only the reverted reservation had made reusable is so no more."""
        holdings, whole = self.live[seq], seq.reserved // self.settings.block
        if holdings.may_hit_up_to > seq.reserved:
            others = {b for other, its in self.live.items() if other is not seq for b in its.blocks}
            unrun = [page for page, index in holdings.held.items() if index >= whole]
            for page in unrun:
                del holdings.held[page]
            self.ledger.may_hit -= {page for page in unrun if page.block not in others}
            holdings.may_hit_up_to = whole * self.settings.block

    def _released(self, seq: Seq, reason: Reason) -> None:
        self.found_no_room.discard(seq)
        if seq in self.live:
            self._commit(seq, commits.on_released(self.settings, seq, reason))
            del self.live[seq]
            drops = reason == "preempted" and not self.settings.traits.keeps_preempted
            if self.allowances.grant(Allowance.DROPS_PREEMPTED, drops):
                for page in set(self._pages(seq, seq.position)) - self.surely_held():
                    self.ledger.must_hit.pop(page, None)

    def _allow(self, seq: Seq, span: range) -> None:
        """Allow hits on the whole blocks of a span that a request loads or is about to compute."""
        first, whole = span.start // self.settings.block, span.stop // self.settings.block
        if self.settings.reuse:
            self.ledger.may_hit.update(self._pages(seq, whole * self.settings.block, first))

    def _allocated(self, pages: int) -> None:
        self.budget.spend(pages)
        self._allow_eviction(pages and self.budget.may_have_evicted)

    def _allow_eviction(self, applies: object, why: Allowance = Allowance.SHORTAGE) -> None:
        if self.allowances.grant(why, applies and self.ledger.must_hit):
            held = self.surely_held()
            self.ledger.must_hit = {p: by for p, by in self.ledger.must_hit.items() if p in held}

    def _commit(self, seq: Seq, made: Iterable[Commit]) -> None:
        for commit in made if self.settings.reuse else ():
            self._enter(seq, commit)

    def _enter(self, seq: Seq, commit: Commit) -> None:
        holdings, size = self.live[seq], self.settings.block
        done = holdings.must_hit_up_to if commit.required_by else holdings.may_hit_up_to
        if commit.length <= done:
            return
        whole, offset = divmod(commit.length, size)
        if commit.required_by and (offset or commit.has_state):
            self._allocated(1)  # A partial block, or a state, may be copied.
        blocks = self.ledger.chain(seq.scope, seq.keys[: commit.length], holdings.blocks[:whole])
        holdings.blocks[:whole] = blocks[:whole]
        for group, rule in enumerate(self.rules):
            may, must = self._kept(seq, commit, rule, range(done // size, len(blocks)))
            for index in may:
                page = Page(blocks[index], group)
                if page not in self.ledger.may_hit and index < whole and index in must:
                    holdings.held[page] = index
                self.ledger.may_hit.add(page)
                if commit.required_by and index in must:
                    self.ledger.must_hit.setdefault(page, commit.required_by)
            if rule.is_state and may:
                self._keep_latest_state(blocks[-1], group)
        holdings.may_hit_up_to = max(holdings.may_hit_up_to, commit.length)
        if commit.required_by:
            holdings.must_hit_up_to = commit.length

    def _kept(
        self, seq: Seq, commit: Commit, rule: Rule, blocks: range
    ) -> tuple[Collection[int], Collection[int]]:
        """Which of a commit's blocks may have a page in a group, and which must."""
        size = self.settings.block
        if rule.keeps_all:
            return blocks, blocks
        unkept = commit.windows == "none" and self.allowances.grant(Allowance.RETENTION)
        if rule.is_state:
            last = blocks[-1:] if commit.has_state else ()
            is_short = self.allowances.grant(
                Allowance.SHORTAGE, last and self.budget.has_been_short
            )
            return last, () if is_short else last
        if commit.windows == "last":
            needed = rule.blocks_read(commit.length, size)
            # An identical prompt resumes one token earlier, and a manager may provide for it.
            return needed | rule.blocks_read(commit.length - 1, size), needed
        # A reply must hit only once it ends, when its early window pages may have been evicted.
        is_late = commit.required_by == "REUSE-6" and self.budget.may_have_evicted
        held_from = seq.position if is_late else seq.hit or 0
        skipped = range(blocks_for(rule.sinks, size), (held_from - rule.recent) // size)
        return blocks, () if unkept else set(blocks).difference(skipped)

    def _keep_latest_state(self, block: Block, group: int) -> None:
        relatives = block.parent.relatives(block.keys[:1]) if block.parent else []
        snapshots = [other for other in relatives if Page(other, group) in self.ledger.may_hit]
        for earlier, later in permutations(snapshots, 2):
            if later.keys[: len(earlier.keys)] == earlier.keys:
                required = self.ledger.must_hit.pop(Page(earlier, group), None)
                self.allowances.grant(Allowance.ONE_SNAPSHOT_A_BLOCK, required)
