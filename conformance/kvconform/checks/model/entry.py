"""Which pages enter the ledger when a request commits tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.checks.model.budget import Budget
from kvconform.checks.model.commits import Commit
from kvconform.checks.model.ledger import Block, Ledger, Page
from kvconform.driver.rules import Rule, blocks_for
from kvconform.driver.state import Seq, State


@dataclass
class Holdings:
    """What the model knows of one live request."""

    blocks: list[Block] = field(default_factory=list)
    """The request's leading whole blocks that the ledger has so far."""
    held: dict[Page, int] = field(default_factory=dict)
    """The cached pages that the request certainly holds, each with its block's index. A block that
    another request committed first is left out, as a manager may keep either copy."""
    may_hit_up_to: int = 0
    """How many of the request's tokens may be reusable."""
    must_hit_up_to: int = 0
    """How many of the request's tokens must be reusable."""
    excuse: Allowance | None = None
    """If it is set, no page that the request commits is required, for this reason."""

    def committed_so_far(self, commit: Commit) -> int:
        """How many tokens the request has already committed as firmly as this commit would."""
        return self.must_hit_up_to if commit.required_by else self.may_hit_up_to


class Entry:
    """Enters in the ledger the pages that requests commit."""

    def __init__(
        self,
        state: State,
        ledger: Ledger,
        budget: Budget,
        allowances: Allowances,
        live: Mapping[Seq, Holdings],
    ) -> None:
        self._state = state
        self._ledger = ledger
        self._budget = budget
        self._allowances = allowances
        self._live = live
        self.just_copied: list[Page] = []
        """The partial blocks and states that the current call commits, and so may have to copy."""
        self.committed_anew: set[Page] = set()
        """Pages that a conversation retained, and that were committed again after they may have
        left the cache. The conversation does not retain the new page."""

    def allow(self, seq: Seq, span: range, *, with_tail: bool = False) -> None:
        """Allow hits on the whole blocks of a span that a request loads or is about to compute.

        `with_tail` allows them on the partial block after those too.
        """
        if not self._state.settings.reuse:
            return
        size = self._state.block
        end = span.stop if with_tail else span.stop // size * size
        blocks = self._ledger.chain(seq.scope, seq.keys[:end])
        for page in self._ledger.pages(blocks[span.start // size :]):
            self._allow_page(seq, page)

    def commit(self, seq: Seq, commit: Commit) -> None:
        """Allow hits on the commit's pages, and require them if a clause says so."""
        holdings, size = self._live[seq], self._state.block
        whole = commit.length // size
        blocks = self._ledger.chain(seq.scope, seq.keys[: commit.length], holdings.blocks[:whole])
        holdings.blocks[:whole] = blocks[:whole]
        new = range(holdings.committed_so_far(commit) // size, len(blocks))

        # A manager need not keep what follows a block that it may have dropped.
        earlier = self._attention_pages(blocks[: new.start][-1:])
        excuses = [*map(self._ledger.excused.get, earlier), holdings.excuse]
        inherited_excuse = next(filter(None, excuses), None)
        may_be_cut_off = not self._ledger.maybe_evicted.isdisjoint(earlier)

        for group, rule in enumerate(self._ledger.rules):
            allowed, kept = self._blocks_with_pages(seq, commit, rule, new)
            is_promised = rule.keeps_all or commit.windows != "none"
            excuse = inherited_excuse if is_promised else Allowance.RETENTION
            for index in allowed:
                page = Page(blocks[index], group)
                is_first_copy = page not in self._ledger.may_hit
                if is_first_copy and is_promised and index in kept and index < whole:
                    holdings.held[page] = index
                self._allow_page(seq, page)
                if commit.required_by and index in kept:
                    self._require(seq, page, commit.required_by, excuse)
                    if may_be_cut_off:
                        self._ledger.maybe_evicted.add(page)
                    if rule.is_state or index == whole:
                        self._note_copy(page)
            if rule.is_state and allowed:
                self._excuse_superseded_snapshots(blocks[-1], group)

        holdings.may_hit_up_to = max(holdings.may_hit_up_to, commit.length)
        if commit.required_by:
            holdings.must_hit_up_to = commit.length

    def _attention_pages(self, blocks: Sequence[Block]) -> list[Page]:
        """The pages of these blocks in the groups that read every position."""
        rules = self._ledger.rules
        return [page for page in self._ledger.pages(blocks) if rules[page.group].keeps_all]

    def _blocks_with_pages(
        self, seq: Seq, commit: Commit, rule: Rule, blocks: range
    ) -> tuple[Collection[int], Collection[int]]:
        """Which of a commit's blocks may have a page in a group, and which must."""
        size = self._state.block
        if rule.keeps_all:
            return blocks, blocks
        if rule.is_state:
            last = blocks[-1:] if commit.has_state else ()
            return last, last
        if commit.windows == "last":
            needed = rule.blocks_read(commit.length, size)
            # An identical prompt resumes one token earlier, and a manager may provide for it.
            return needed | rule.blocks_read(commit.length - 1, size), needed
        # Generated tokens are required only at release, when their early window pages may be gone.
        is_late = commit.required_by == "REUSE-6" and self._budget.may_have_evicted
        held_from = seq.position if is_late else seq.hit or 0
        never_held = range(blocks_for(rule.sinks, size), (held_from - rule.recent) // size)
        return blocks, set(blocks).difference(never_held)

    def _allow_page(self, seq: Seq, page: Page) -> None:
        ledger, block = self._ledger, page.block
        if page in ledger.retained and not ledger.is_required(page):
            self.committed_anew.add(page)
        ledger.may_hit.add(page)
        # A compressed layer has no entry for the last token of some partial blocks.
        if self._state.asks_for_list and len(block.keys) % ledger.rules[page.group].stride == 0:
            last = block.index * self._state.block + len(block.keys) - 1
            ledger.fingerprints[page] = int(seq.fingerprints[last])

    def _require(self, seq: Seq, page: Page, clause: str, excuse: Allowance | None) -> None:
        ledger = self._ledger
        if page not in self._live[seq].held and page not in ledger.must_hit:
            # Another request computed the block first, but the cache may have this one's copy.
            for holdings in self._live.values():
                holdings.held.pop(page, None)
        if excuse is None:
            ledger.excused.pop(page, None)
        elif page not in ledger.must_hit:
            ledger.excused[page] = excuse
        ledger.must_hit.setdefault(page, clause)
        ledger.maybe_evicted.discard(page)
        ledger.committed_by[page.block] = seq.name, self._state.step
        if self._state.settings.lookahead:
            end = page.block.index * self._state.block + len(page.block.keys)
            ledger.next_keys[page].update(seq.keys[end : end + 1])

    def _note_copy(self, page: Page) -> None:
        """No request holds the copy of a partial block or a state, so another request's commit in
        the same call may evict it."""
        self.just_copied.append(page)
        if self._budget.may_have_evicted and len(self._live) > 1:
            self._ledger.maybe_evicted.add(page)

    def _excuse_superseded_snapshots(self, block: Block, group: int) -> None:
        quirk = Allowance.ONE_SNAPSHOT_A_BLOCK
        if not self._allowances.has(quirk):
            return
        siblings = block.similar_siblings()
        snapshots = [other for other in siblings if Page(other, group) in self._ledger.may_hit]
        for earlier, later in permutations(snapshots, 2):
            if later.keys[: len(earlier.keys)] == earlier.keys:
                self._ledger.excuse_alone(Page(earlier, group), quirk)
