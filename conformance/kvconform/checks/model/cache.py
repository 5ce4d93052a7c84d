"""Follows the requests, and keeps the ledger of what may and must be cached."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.checks.model import commits
from kvconform.checks.model.budget import Budget
from kvconform.checks.model.commits import Commit
from kvconform.checks.model.entry import Entry, Holdings
from kvconform.checks.model.ledger import COMMITTED, Ledger, Page
from kvconform.checks.model.store import StoreModel
from kvconform.checks.model.turns import Turns
from kvconform.checks.model.waiting import WaitingModel
from kvconform.driver import events
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq, State
from kvconform.protocol import Reason
from kvconform.results import Notes


class CacheModel:
    def __init__(self, state: State, notes: Notes, store: StoreModel) -> None:
        self.state, self.settings = state, state.settings
        self.rules = [replace(rule, recent=rule.recent or 1) for rule in state.rules]
        """A window of 1 reads no earlier position. It counts as a window of 2 here, because a
        manager may still need a page in order to find the prefix."""
        self.notes, self.store = notes, store
        self.allowances = Allowances(state.settings.traits, notes)
        self.budget = Budget(state, self.allowances)
        self.ledger = Ledger(state.block, self.rules)
        self.live: dict[Seq, Holdings] = {}
        self.refused_before: set[Seq] = set()
        """The live requests that have asked for tokens and got none, in some reservation."""
        self.turns = Turns(state, self.allowances)
        self.waiting = WaitingModel(state)
        self.entry = Entry(state, self.ledger, self.budget, self.allowances, self.live)

    def observe(self, event: events.Admitted | events.Change) -> None:
        size = self.settings.block
        match event:
            case events.LookedUp(seq, hit):
                self._started(seq, hit)
            case events.Scheduled(granted, loads, passes_on):
                self._allocated(sum(blocks_for(len(span), size) for span in loads))
                # As with a grant, the copies for the hit before a load may be made only now.
                self.budget.attempts += sum(self._copies_for(span.start) for span in loads)
                if self._may_evict_before_a_lookup(granted):
                    self.note_possible_evictions()
                if len(granted) > 1 and self.settings.traits.publishes == "reserved":
                    for seq, span in granted.items():
                        # What a connector loads for the step may be shared in it too.
                        shared = range(span.stop) if self.state.config.connector else span
                        self.entry.allow(seq, shared)
                for seq in passes_on:
                    self.entry.allow(seq, range(granted[seq].stop), with_tail=True)
            case events.SkippingAhead(seq, start):
                holdings, whole = self.live[seq], start - start % size
                holdings.may_hit_up_to = max(holdings.may_hit_up_to, whole)
                holdings.must_hit_up_to = max(holdings.must_hit_up_to, whole)
                self._allocated(self._copies_for(start))
            case events.Skipping(seq, start) if start > seq.position:
                self._allocated(blocks_for(start - seq.position, size))
                self.entry.allow(seq, range(start))
            case events.Granted(seq, span):
                self._granted(seq, span)
                if seq.drafts and self.state.config.has_state:
                    self._allocated(len(span))
                self._commit(seq, commits.on_reserved(self.settings, seq))
            case events.Reserved(waiting) if waiting:
                self.refused_before.update(waiting)
                if not self.budget.fits():
                    self._ran_out()
            case events.Denied(newcomer=seq):
                is_hopeless = seq is not None and self.budget.can_never_fit(seq)
                if not is_hopeless:  # Nothing may be evicted for a prompt that can never fit.
                    self._ran_out()
            case events.Transferring():  # It may take pages, or keep them from being freed.
                self._ran_out()
            case events.Computed(seq) | events.Accepted(seq) if seq in self.live and not seq.drafts:
                self._commit(seq, commits.on_computed(self.settings, seq))
            case events.LoadEnded(seq, span) if seq.weights == self.state.weights_of(seq.scope):
                self.entry.allow(seq, range(span.stop), with_tail=True)
            case events.Reverted(granted):
                for seq in granted:
                    self._reverted(seq)
            case events.Suspended(seq):
                pages = blocks_for(seq.position, size)
                self.budget.send_below(pages)
                self._allocated(pages)
            case events.Requeueing(seq, has_wrong_kv):
                self._released(seq, "preempted")
                if has_wrong_kv or self.state.config.store:
                    self._looked_up_unseen(seq)
            case events.Admitted(seq):
                self.budget.admit(seq)
                if seq.is_looked_up_unseen:
                    self._looked_up_unseen(seq)
            case events.Released(seq, reason):
                if seq.hit is None and self.state.config.store:
                    self._allow_what_may_have_been_loaded(seq)
                self._released(seq, reason)
            case events.Forked(parent, child):
                self._forked(parent, child)
            case events.Emptied(lora_id):
                self.ledger.clear(lora_id)

    def note_possible_evictions(self) -> None:
        """Mark every required page that no request holds as possibly evicted."""
        unsuspected = self.ledger.must_hit.keys() - self.ledger.maybe_evicted
        if unsuspected:
            self.ledger.note_possible_eviction(unsuspected - self.surely_held())

    def has_room_for_copies(self) -> bool:
        usages = (self.state.polled[group.pool] for group in self.state.layout.groups)
        return all(usage.free + usage.cached >= len(self.entry.just_copied) for usage in usages)

    def sources_of_copies(self, seq: Seq) -> list[Page]:
        """The cached pages that the request's hit has to copy, or else take over."""
        if seq.is_looked_up_unseen and (seq.hit is None or not seq.shares_last_block):
            return self._similar_pages(seq, len(seq.tokens) - 1, 0)
        if seq.hit is None:
            return []
        end = seq.position if seq.shares_last_block else seq.local_hit
        pages = self._similar_pages(seq, end, (end - 1) // self.settings.block)
        is_partial = end % self.settings.block
        return [page for page in pages if is_partial or self.rules[page.group].is_state]

    def surely_held(self) -> set[Page]:
        """The cached pages that live requests hold, and that so cannot be evicted."""
        held: set[Page] = set()
        for seq, holdings in self.live.items():
            # A request that loads the tokens after its hit may let go of the hit's window at once.
            connector = self.state.connector
            offered = connector.loads.get(seq.name) or connector.offered(seq.name)
            position = max(seq.position, offered.stop if offered else 0)
            # A state is copied out of the cache and into it, so no request need hold one.
            # A window of smaller blocks may have let go of a part of any block that it reads.
            needed = [
                ()
                if rule.is_state or (pages > 1 and not rule.keeps_all)
                else rule.blocks_read(position, self.settings.block)
                for rule, pages in zip(self.rules, self.state.pages_per_block, strict=True)
            ]
            # Generated blocks may be committed only at release, and be duplicates by then.
            committed = max(seq.prompt_length, seq.hit or 0) // self.settings.block
            held.update(
                page
                for page, i in holdings.held.items()
                if i < committed and i in needed[page.group]
            )
        return held

    def _similar_pages(self, seq: Seq, length: int, first: int) -> list[Page]:
        """The pages of the request's blocks from index `first` up to `length` tokens, and those of
        the siblings that begin with the same token."""
        blocks = self.ledger.chain(seq.scope, seq.keys[:length])[first:]
        return self.ledger.pages(other for block in blocks for other in block.similar_siblings())

    def _copies_for(self, hit: int) -> int:
        """How many pages a request may copy in order to go on from here: a block, and a state."""
        return bool(hit % self.settings.block) + self.state.config.has_state

    def _pages_ahead(self, seq: Seq) -> int:
        """How many pages the request may take for tokens that it has not been granted.

        With `max_tokens`, those are the rest of its prompt and all of its reply.
        """
        to_its_end = blocks_for(max(0, seq.longest - seq.reserved), self.settings.block)
        return self.settings.traits.spare_pages + to_its_end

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
            self.ledger.excuse(self._similar_pages(seq, local_hit, whole), Allowance.TAKEOVER)
        self._allocated(self._copies_for(local_hit) + self._pages_ahead(seq))
        # It may take the pages of its whole prompt at once, and those of its hit from a lower tier.
        self._may_evict()
        if self.state.config.has_tiers:
            self.budget.attempts += whole

    def _granted(self, seq: Seq, span: range) -> None:
        """Count a grant's pages. Any grant may evict, as it may take spare pages and states."""
        size = self.settings.block
        new_pages = blocks_for(span.stop, size) - blocks_for(span.start, size)
        # The copies that were counted at its admission may be made only now.
        shared = seq.position if seq.shares_last_block else seq.local_hit
        copies = self._copies_for(shared) if seq.may_borrow else 0
        self.budget.spent += new_pages
        self.budget.attempts += new_pages + copies + self._pages_ahead(seq)
        self._may_evict()

    def _forked(self, parent: Seq, child: Seq) -> None:
        """Parent or child may copy the partial last block, so neither certainly holds it."""
        holdings, whole = self.live[parent], parent.position // self.settings.block
        holdings.held = {page: index for page, index in holdings.held.items() if index < whole}
        self.live[child] = replace(holdings, blocks=holdings.blocks[:], held=dict(holdings.held))
        self._allocated(2 * self._copies_for(parent.position) + self._pages_ahead(child))

    def _stops_short(self, seq: Seq, blocks: int) -> bool:
        """Whether a hit of this many blocks ends before one whose full-attention page may exist."""
        committed = self.ledger.presence(seq.scope, seq.keys[:-1])[COMMITTED]
        end_of_next = (blocks + 1) * self.settings.block
        return end_of_next < len(seq.keys) and any(
            rule.keeps_all and committed[group, end_of_next - 1]
            for group, rule in enumerate(self.rules)
        )

    def _looked_up_unseen(self, seq: Seq) -> None:
        """The suite does not see the lookup, so it may have taken over any matching block."""
        if self.settings.partial and not self.settings.copies:
            self.ledger.excuse(self._similar_pages(seq, len(seq.tokens) - 1, 0), Allowance.TAKEOVER)

    def _allow_what_may_have_been_loaded(self, seq: Seq) -> None:
        """The request ends before any grant has shown how much its store had given it."""
        if seq.weights == self.state.weights_of(seq.scope):
            in_store = self.store.ledger.presence(seq.scope, seq.keys[:-1])[COMMITTED].any(axis=0)
            end = int(in_store.nonzero()[0].max(initial=-1)) + 1
            self.entry.allow(seq, range(end), with_tail=True)

    def _reverted(self, seq: Seq) -> None:
        """Forbid hits on the pages that only the reverted reservation had made reusable."""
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
        self.refused_before.discard(seq)
        if seq in self.live:
            is_short = self.budget.may_have_evicted
            made = commits.on_released(self.settings, seq, reason, may_have_evicted=is_short)
            self._commit(seq, made)
            del self.live[seq]
            if reason == "preempted" and not self.settings.traits.keeps_preempted:
                pages = self.ledger.pages(self.ledger.chain(seq.scope, seq.keys[: seq.position]))
                pages += self._similar_pages(seq, seq.position, seq.position // self.settings.block)
                # A request that need not have committed its page yet may hold a copy of its own.
                kept = self.surely_held() & self.ledger.must_hit.keys()
                self.ledger.excuse(set(pages) - kept, Allowance.DROPS_PREEMPTED)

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
            if commit.length <= self.live[seq].committed_so_far(commit):
                continue
            if commit.required_by and (commit.length % self.settings.block or commit.has_state):
                self._allocated(1)  # A partial block, or a state, may be copied.
            self.entry.commit(seq, commit)
