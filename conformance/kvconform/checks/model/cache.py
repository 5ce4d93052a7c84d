"""Follows the requests, and keeps the ledger of what may and must be cached."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import permutations

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.checks.model import commits
from kvconform.checks.model.budget import Budget
from kvconform.checks.model.commits import Commit
from kvconform.checks.model.ledger import Block, Ledger, Page
from kvconform.checks.model.store import StoreModel
from kvconform.checks.model.turns import Turns
from kvconform.checks.model.waiting import WaitingModel
from kvconform.driver import events
from kvconform.driver.rules import Rule, blocks_for
from kvconform.driver.state import Seq, State
from kvconform.protocol import Reason
from kvconform.results import Notes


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
    excuse: Allowance | None = None
    """Why nothing that it commits is required."""


class CacheModel:
    def __init__(self, state: State, notes: Notes, store: StoreModel) -> None:
        self.state, self.settings = state, state.settings
        self.rules = [replace(rule, recent=rule.recent or 1) for rule in state.rules]
        """A manager may know a prefix by its pages, so a window of 1 is owed what one of 2 is."""
        self.notes, self.store = notes, store
        self.allowances = Allowances(state.settings.traits, notes)
        self.budget = Budget(state, self.allowances)
        self.ledger = Ledger(state.block, self.rules)
        self.live: dict[Seq, Holdings] = {}
        self.passed_over: set[Seq] = set()
        self.turns = Turns(state, self.allowances)
        self.waiting = WaitingModel(state)
        self.just_copied: list[Page] = []
        """The partial blocks and states that the current call commits, and so may have to copy."""
        self.committed_anew: set[Page] = set()
        """The pages of conversations' records that were committed again after they may have left
        the cache. No earlier record lists the new page."""

    def observe(self, event: events.Admitted | events.Change) -> None:
        size = self.settings.block
        match event:
            case events.LookedUp(seq, hit):
                self._started(seq, hit)
            case events.Scheduled(granted, loads, passes_on):
                self._allocated(sum(blocks_for(len(span), size) for span in loads))
                if self._may_evict_before_a_lookup(granted):
                    self.note_possible_evictions()
                if len(granted) > 1 and self.settings.traits.publishes == "reserved":
                    for seq, span in granted.items():
                        self._allow(seq, range(span.stop) if self.state.config.connector else span)
                for seq in passes_on:
                    self._allow(seq, range(granted[seq].stop), with_tail=True)
            case events.SkippingAhead(seq, start):
                holdings, whole = self.live[seq], start - start % size
                holdings.may_hit_up_to = max(holdings.may_hit_up_to, whole)
                holdings.must_hit_up_to = max(holdings.must_hit_up_to, whole)
                self._allocated(self._copies_for(start))
            case events.Skipping(seq, start) if start > seq.position:
                self._allocated(blocks_for(start - seq.position, size))
                self._allow(seq, range(start))
            case events.Granted(seq, span):
                self._granted(seq, span)
                if seq.drafts and self.state.config.has_state:
                    self._allocated(len(span))
                self._commit(seq, commits.on_reserved(self.settings, seq))
            case events.Reserved(waiting) if waiting:
                self.passed_over.update(waiting)
                if not self.budget.fits():
                    self._ran_out()
            case events.Denied(newcomer=seq) if not (seq and self.budget.can_never_fit(seq)):
                self._ran_out()
            case events.Transferring():  # It may take pages, or keep them from being freed.
                self._ran_out()
            case events.Computed(seq) | events.Accepted(seq) if seq in self.live and not seq.drafts:
                self._commit(seq, commits.on_computed(self.settings, seq))
            case events.LoadEnded(seq, span) if seq.weights == self.state.weights_of(seq.scope):
                self._allow(seq, range(span.stop), with_tail=True)
            case events.Reverted(granted):
                for seq in granted:
                    self._reverted(seq)
            case events.Suspended(seq):
                self.budget.send_below(pages := blocks_for(seq.position, size))
                self._allocated(pages)
            case events.Requeueing(seq, has_wrong_kv):
                self._released(seq, "preempted")
                if has_wrong_kv or self.state.config.store:
                    self._looked_up_unseen(seq)
            case events.Admitted(seq) if seq.is_looked_up_unseen:
                self._looked_up_unseen(seq)
            case events.Released(seq, reason):
                self._released(seq, reason)
            case events.Forked(parent, child):
                self._forked(parent, child)
            case events.Emptied(lora_id):
                self.ledger.clear(lora_id)

    def note_possible_evictions(self) -> None:
        """Any page that no request holds may have been a victim."""
        unsuspected = self.ledger.must_hit.keys() - self.ledger.maybe_evicted
        if unsuspected:
            self.ledger.note_possible_eviction(unsuspected - self.surely_held())

    def has_room_for_copies(self) -> bool:
        usages = (self.state.polled[group.pool] for group in self.state.layout.groups)
        return all(usage.free + usage.cached >= len(self.just_copied) for usage in usages)

    def sources_of_copies(self, seq: Seq) -> list[Page]:
        """The cached pages that the request's hit has to copy, or else take over."""
        if seq.is_looked_up_unseen and (seq.hit is None or not seq.shares_last_block):
            return self._relatives(seq, len(seq.tokens) - 1, 0)
        if seq.hit is None:
            return []
        end = seq.position if seq.shares_last_block else seq.local_hit
        pages = self._relatives(seq, end, (end - 1) // self.settings.block)
        is_partial = end % self.settings.block
        return [page for page in pages if is_partial or self.rules[page.group].is_state]

    def surely_held(self) -> set[Page]:
        held: set[Page] = set()
        for seq, holdings in self.live.items():
            # A request that loads the tokens after its hit may let go of the hit's window at once.
            connector = self.state.connector
            offered = connector.loads.get(seq.name) or connector.offered(seq.name)
            position = max(seq.position, offered.stop if offered else 0)
            # A state is copied out of the cache and into it, so no request need hold one.
            needed = [
                () if rule.is_state else rule.blocks_read(position, self.settings.block)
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

    def _relatives(self, seq: Seq, length: int, first: int) -> list[Page]:
        blocks = self.ledger.chain(seq.scope, seq.keys[:length])[first:]
        return self.ledger.pages(other for block in blocks for other in block.siblings())

    def _copies_for(self, hit: int) -> int:
        return bool(hit % self.settings.block) + self.state.config.has_state

    def _pages_ahead(self, seq: Seq) -> int:
        """How many pages the request may take for tokens that it does not have yet."""
        for_reply = blocks_for(max(0, seq.longest - len(seq.tokens)), self.settings.block)
        return self.settings.traits.spare_pages + for_reply

    def _started(self, seq: Seq, local_hit: int) -> None:
        size = self.settings.block
        whole, offset = divmod(local_hit, size)
        blocks = self.ledger.chain(seq.scope, seq.keys[: local_hit - offset])
        held = {page: page.block.index for page in self.ledger.pages(blocks)}
        self.live[seq] = Holdings(blocks, held, local_hit - offset, local_hit - offset)
        if not self.settings.traits.publishes_past_forks and self._stops_short(seq, whole):
            self.live[seq].excuse = Allowance.STOPS_AT_FORKS
        for page in held.keys() & self.ledger.excused.keys():  # The hit shows that it is there.
            if self.rules[page.group].keeps_all:
                del self.ledger.excused[page]
        self.ledger.maybe_evicted -= {page for page in held if self.rules[page.group].keeps_all}
        if offset and not self.settings.copies:
            self.ledger.excuse(self._relatives(seq, local_hit, whole), Allowance.TAKEOVER)
        self._allocated(self._copies_for(local_hit) + self._pages_ahead(seq))
        # It may take the pages of its whole prompt at once, and those of its hit from a lower tier.
        self._may_evict()
        if self.state.config.has_tiers:
            self.budget.attempts += whole

    def _granted(self, seq: Seq, span: range) -> None:
        """Any grant may evict, as spare pages and states may be taken at any step."""
        size = self.settings.block
        new_pages = blocks_for(span.stop, size) - blocks_for(span.start, size)
        # The copies that were counted at its admission may be made only now.
        shared = seq.position if seq.shares_last_block else seq.local_hit
        copies = self._copies_for(shared) if seq.may_borrow else 0
        self.budget.spent += new_pages
        self.budget.attempts += new_pages + copies + self._pages_ahead(seq)
        self._may_evict()

    def _forked(self, parent: Seq, child: Seq) -> None:
        """Either may copy the last block, and then holds no cached page of it."""
        holdings, whole = self.live[parent], parent.position // self.settings.block
        holdings.held = {page: index for page, index in holdings.held.items() if index < whole}
        self.live[child] = replace(holdings, blocks=holdings.blocks[:], held=dict(holdings.held))
        self._allocated(2 * self._copies_for(parent.position) + self._pages_ahead(child))

    def _stops_short(self, seq: Seq, blocks: int) -> bool:
        """Whether a full-attention group may have the block after this many."""
        size = self.settings.block
        present = self.ledger.presence(seq.scope, seq.keys[:-1])[1, :, (blocks + 1) * size - 1 :]
        return any(
            rule.keeps_all and row[:1].any() for rule, row in zip(self.rules, present, strict=True)
        )

    def _looked_up_unseen(self, seq: Seq) -> None:
        """It may take over any block of its prompt."""
        if self.settings.partial and not self.settings.copies:
            self.ledger.excuse(self._relatives(seq, len(seq.tokens) - 1, 0), Allowance.TAKEOVER)

    def _reverted(self, seq: Seq) -> None:
        """What only the reverted reservation had made reusable is so no more."""
        holdings, whole = self.live[seq], seq.reserved // self.settings.block
        if holdings.may_hit_up_to > seq.reserved:
            others = {b for other, its in self.live.items() if other is not seq for b in its.blocks}
            unrun = [page for page, index in holdings.held.items() if index >= whole]
            for page in unrun:
                del holdings.held[page]
            self.ledger.may_hit -= {
                p for p in unrun if p.block not in others and p not in self.ledger.must_hit
            }
            holdings.may_hit_up_to = whole * self.settings.block

    def _released(self, seq: Seq, reason: Reason) -> None:
        self.passed_over.discard(seq)
        if seq in self.live:
            self._commit(seq, commits.on_released(self.settings, seq, reason))
            del self.live[seq]
            if reason == "preempted" and not self.settings.traits.keeps_preempted:
                pages = self.ledger.pages(self.ledger.chain(seq.scope, seq.keys[: seq.position]))
                pages += self._relatives(seq, seq.position, seq.position // self.settings.block)
                self.ledger.excuse(set(pages) - self.surely_held(), Allowance.DROPS_PREEMPTED)

    def _allow(self, seq: Seq, span: range, *, with_tail: bool = False) -> None:
        """Allow hits on the whole blocks of a span that a request loads or is about to compute.

        Once it has loaded them, a release may commit the partial block after them too.
        """
        size = self.settings.block
        end = span.stop if with_tail else span.stop // size * size
        blocks = self.ledger.chain(seq.scope, seq.keys[:end])
        for page in self.ledger.pages(blocks[span.start // size :] if self.settings.reuse else ()):
            self._may_hit(seq, page)

    def _may_hit(self, seq: Seq, page: Page) -> None:
        ledger, block = self.ledger, page.block
        if page in ledger.recorded and not ledger.is_required(page):
            self.committed_anew.add(page)
        ledger.may_hit.add(page)
        # A compressed layer has no entry for the last token of some partial blocks.
        if self.state.asks_for_list and len(block.keys) % self.rules[page.group].stride == 0:
            last = block.index * self.settings.block + len(block.keys) - 1
            ledger.fingerprints[page] = int(seq.fingerprints[last])

    def _may_evict_before_a_lookup(self, granted: Collection[Seq]) -> bool:
        """Whether this reservation may have evicted pages before it looked a request up."""
        asking = [seq for seq in self.state.live.values() if seq.remaining]
        queued = [seq for seq in granted if seq.hit is None]
        is_in_doubt = any(len(asking) > 1 or seq.is_looked_up_unseen for seq in queued)
        return is_in_doubt and not self.budget.is_ample_for(asking)

    def _ran_out(self) -> None:
        self.budget.run_out()
        self.note_possible_evictions()

    def _allocated(self, pages: int) -> None:
        self.budget.spent += pages
        self.budget.attempts += pages
        if pages:
            self._may_evict()

    def _may_evict(self) -> None:
        if self.budget.may_have_evicted:
            self.note_possible_evictions()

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
        fresh = range(done // size, len(blocks))
        # What follows a block that the manager may have dropped may not have been kept either.
        before = self.ledger.pages(blocks[: fresh.start][-1:])
        before = [page for page in before if self.rules[page.group].keeps_all]
        doubts = [*map(self.ledger.excused.get, before), holdings.excuse]
        # Nobody holds a copy, so another request's commit in the same call may evict it.
        may_lose_copies = self.budget.may_have_evicted and len(self.live) > 1
        may_be_cut_off = not self.ledger.maybe_evicted.isdisjoint(before)
        for group, rule in enumerate(self.rules):
            may, must = self._kept(seq, commit, rule, fresh)
            unkept = commit.windows == "none" and not rule.keeps_all
            excuse = Allowance.RETENTION if unkept else next(filter(None, doubts), None)
            for index in may:
                page, is_required = Page(blocks[index], group), index in must and not unkept
                is_new = page not in self.ledger.may_hit
                if is_new and index < whole and is_required:
                    holdings.held[page] = index
                self._may_hit(seq, page)
                if commit.required_by and index in must:
                    if page not in holdings.held and page not in self.ledger.must_hit:
                        for other in self.live.values():  # It may not have published its copy.
                            other.held.pop(page, None)
                    self._require(page, commit.required_by, excuse)
                    self.ledger.committed_by[page.block] = seq.name, self.state.step
                    is_copy = rule.is_state or index == whole
                    if is_copy:
                        self.just_copied.append(page)
                    if may_be_cut_off or (is_copy and may_lose_copies):
                        self.ledger.maybe_evicted.add(page)
            if rule.is_state and may:
                self._keep_latest_state(blocks[-1], group)
        holdings.may_hit_up_to = max(holdings.may_hit_up_to, commit.length)
        if commit.required_by:
            holdings.must_hit_up_to = commit.length

    def _require(self, page: Page, clause: str, excuse: Allowance | None) -> None:
        if excuse is None:
            self.ledger.excused.pop(page, None)
        elif page not in self.ledger.must_hit:
            self.ledger.excused[page] = excuse
        self.ledger.must_hit.setdefault(page, clause)
        self.ledger.maybe_evicted.discard(page)

    def _kept(
        self, seq: Seq, commit: Commit, rule: Rule, blocks: range
    ) -> tuple[Collection[int], Collection[int]]:
        """Which of a commit's blocks may have a page in a group, and which must."""
        size = self.settings.block
        if rule.keeps_all:
            return blocks, blocks
        if rule.is_state:
            last = blocks[-1:] if commit.has_state else ()
            return last, last
        if commit.windows == "last":
            needed = rule.blocks_read(commit.length, size)
            # An identical prompt resumes one token earlier, and a manager may provide for it.
            return needed | rule.blocks_read(commit.length - 1, size), needed
        # A reply must hit only once it ends, when its early window pages may have been evicted.
        is_late = commit.required_by == "REUSE-6" and self.budget.may_have_evicted
        held_from = seq.position if is_late else seq.hit or 0
        skipped = range(blocks_for(rule.sinks, size), (held_from - rule.recent) // size)
        return blocks, set(blocks).difference(skipped)

    def _keep_latest_state(self, block: Block, group: int) -> None:
        snapshots = [b for b in block.siblings() if Page(b, group) in self.ledger.may_hit]
        if self.allowances.has(Allowance.ONE_SNAPSHOT_A_BLOCK):
            for earlier, later in permutations(snapshots, 2):
                if later.keys[: len(earlier.keys)] == earlier.keys:
                    self.ledger.excuse_alone(Page(earlier, group), Allowance.ONE_SNAPSHOT_A_BLOCK)
