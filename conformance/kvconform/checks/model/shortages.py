"""The losses that `usage` shows and the memory does not: pages dropped, and not yet overwritten."""

from collections import Counter
from collections.abc import Sequence

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import Block, Page
from kvconform.driver import events
from kvconform.driver.rules import Rule, blocks_for
from kvconform.driver.state import Seq
from kvconform.protocol import Usage

_Failure = events.Denied | events.Reserved | events.Reverted | events.Released
_Heard = _Failure | events.Polled | events.Measured | events.Inspected


class ShortageModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._state, self._budget = cache, cache.state, cache.budget
        layout = cache.state.layout
        self._groups_in = Counter(group.pool for group in layout.groups)
        self._attempts_at_poll = 0
        self._duplicates: Counter[int] = Counter()
        """By pool, how many more pages the last step read than it has distinct blocks."""
        self._without_room: dict[Seq, list[Page]] = {}
        """The requests that may have taken these pages over, as the pool was full."""
        self._have_run: set[Seq] = set()
        # Since the last poll:
        self._has_failed = False
        self._unusable_tails = 0

    def observe(self, event: _Heard) -> None:
        match event:
            case events.Denied() | events.Reverted() | events.Reserved([_, *_]):
                self._has_failed = True
            case events.Released(seq):
                settings = self._state.settings
                keeps_tails = settings.partial or settings.policy
                self._unusable_tails += not keeps_tails and seq.reserved % settings.block > 0
                # It may have been given pages that no step has named.
                self._has_failed |= not seq.first_step
            case events.Measured(_, step, pages_read) if step is not None:
                self._have_run = set(step if self._state.sees_memory else ())
                self._duplicates.clear()
                if self._budget.may_have_evicted and self._state.polls:
                    for pool, count in pages_read.items():
                        self._duplicates[pool] = max(0, count - self._seen_in_use(pool))
            case events.Inspected():
                for seq, sources in self._without_room.items():
                    unseen = (p for p in sources if seq not in self._have_run or self._hides(p))
                    self._cache.ledger.excuse(unseen, Allowance.TAKEOVER)
                self._without_room.clear()
                self._have_run.clear()
            case events.Polled(before, after) if not self._state.settings.traits.has_pages:
                if not all(usage.free for usage in (*before, *after)):
                    ledger = self._cache.ledger
                    required = ledger.must_hit.keys() - ledger.excused.keys()
                    ledger.excuse(required, Allowance.NO_FREE_ENTRY)
            case events.Polled(before, after):
                if self._budget.has_been_short:
                    self._judge_copies(before, after)
                if self._budget.may_have_evicted and self._cache.ledger.must_hit:
                    self._judge_losses(before, after)
                self._attempts_at_poll = self._budget.attempts
                self._has_failed, self._unusable_tails = False, 0
                self._cache.just_committed.clear()

    def _hides(self, source: Page) -> bool:
        """A request's first write shows whether it took a page over, unless that was one of two
        copies, or a state, which it may write elsewhere."""
        return source in self._cache.lost_a_copy or self._state.rules[source.group].is_state

    def _judge_copies(self, before: Sequence[Usage], after: Sequence[Usage]) -> None:
        """With no page for a copy, a snapshot is not taken, and a hit takes its source over."""
        cache, layout = self._cache, self._state.layout
        wanted = Counter(layout.groups[page.group].pool for page in cache.just_committed)
        if any(before[pool].free + before[pool].cached < n for pool, n in wanted.items()):
            cache.ledger.excuse(cache.just_committed, Allowance.NO_ROOM_FOR_COPY)
        if any(not after[pool].free + after[pool].cached for pool in self._groups_in):
            for seq in self._state.live.values():
                if seq.may_borrow:
                    self._without_room[seq] = cache.sources_of_copies(seq)

    def _judge_losses(self, before: Sequence[Usage], after: Sequence[Usage]) -> None:
        state, allocated = self._state, self._budget.attempts - self._attempts_at_poll
        is_lru = state.settings.traits.eviction == "lru"
        for pool, (earlier, now) in enumerate(zip(before, after, strict=True)):
            groups = self._groups_in[pool] or len(state.rules)
            # Had nothing been dropped, no more pages than these could be free.
            most_free = max(0, earlier.free + (self._unusable_tails - allocated) * groups)
            has_dropped = now.cached < earlier.cached or now.free > earlier.free
            if now.free > most_free and has_dropped:
                if self._has_failed:
                    self._cache.excuse_idle(Allowance.FAILED_ALLOCATION)
                elif not is_lru:
                    self._cache.excuse_idle(Allowance.NEEDLESS_EVICTION)
            may_have_taken = now.cached < earlier.cached or (allocated and not now.free)
            if may_have_taken and pool in self._groups_in and now.in_use > self._seen_in_use(pool):
                spare = state.settings.traits.spare_pages
                why = Allowance.SPARE_PAGES if spare else Allowance.UNSEEN_ALLOCATION
                self._cache.excuse_idle(why)

    def _seen_in_use(self, pool: int) -> int:
        """How many pages, at least, requests hold for tokens that have been granted or reused."""
        groups = enumerate(self._state.layout.groups)
        held = sum(self._held(self._state.rules[i]) for i, group in groups if group.pool == pool)
        return held + self._duplicates[pool]

    def _held(self, rule: Rule) -> int:
        size, private = self._state.block, 0
        shared: set[Block] = set()
        sources: list[Block] = []
        for seq in self._state.holders():
            indices = rule.blocks_read(seq.position, size)
            if step := rule.writes(range(seq.position, seq.reserved)):
                indices.update(range(step.start // size, blocks_for(step.stop, size)))
            if 0 < seq.reserved % size < rule.stride:  # No entry shows where its last page is.
                indices.discard(seq.reserved // size)
            known = seq.position if not seq.was_granted else seq.position // size * size
            blocks = self._cache.ledger.chain(seq.scope, seq.keys[:known])
            indexed = [blocks[index] for index in indices if index < len(blocks)]
            private += len(indices) - len(indexed)
            shared.update(block for block in indexed if len(block.keys) == size)
            sources += [block for block in indexed if len(block.keys) < size]
        # A hit that ends inside a block holds the page of that block, or of one that begins alike.
        for source in sources:
            if shared.isdisjoint(source.siblings()):
                shared.add(source)
        return len(shared) + private
