"""Sees evictions: a page is required until its contents are overwritten, in whichever tier."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import Page
from kvconform.checks.model.residency import Place, Turnover
from kvconform.driver import events


@dataclass
class Interval:
    """What `usage` has shown since the last step, by pool."""

    least_free: list[int]
    free_pages_used: Counter[int] = field(default_factory=Counter)
    newly_idle: Counter[int] = field(default_factory=Counter)


class EvictionModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._state, self._ledger = cache, cache.state, cache.ledger
        self._is_lru = cache.settings.traits.eviction == "lru"
        self._interval = Interval([usage.free for usage in cache.state.polled])
        self._copies_due: deque[dict[Page, bool]] = deque()
        """For each pending step, the commits whose copies it may carry, and whether a request still
        held the original."""
        self._needlessly_lost: set[Page] = set()
        """They stay required, whatever is evicted later."""

    def observe(self, event: events.Scheduled | events.Polled | events.Inspected) -> None:
        cache, interval = self._cache, self._interval
        match event:
            case _ if not self._state.sees_memory:
                pass
            case events.Scheduled():
                holders = set(self._state.holders())
                due = {page: bool(seqs & holders) for page, seqs in cache.maybe_copied.items()}
                self._copies_due.append(due)
                cache.maybe_copied.clear()
            case events.Polled(before, after):
                for pool, (earlier, now) in enumerate(zip(before, after, strict=True)):
                    interval.free_pages_used[pool] += max(0, earlier.free - now.free)
                    interval.newly_idle[pool] += max(0, now.cached - earlier.cached)
                    interval.least_free[pool] = min(interval.least_free[pool], earlier.free)
            case events.Inspected(memory):
                due = self._copies_due.popleft() if self._copies_due else {}
                # With steps reserved ahead, the counts do not say for which step a page was taken.
                is_ahead = bool(self._state.pending or cache.maybe_copied)
                if is_ahead:
                    self._interval = Interval([-1] * len(memory))
                if turnover := cache.residency.end_step(memory, cache.budget.may_have_evicted):
                    self._judge(turnover, due)
                cache.lost_a_copy = set().union(*turnover.thinned.values()) if turnover else set()
                self._interval = Interval([-1 if is_ahead else u.free for u in self._state.polled])

    def _judge(self, turnover: Turnover, copies_due: dict[Page, bool]) -> None:
        """Of the pages that were taken, those that were not free were evicted.

        Where contents lay in two places, the one that is overwritten may or may not have been in
        the cache. It was not, if pages that surely were account for every eviction.
        """
        ledger, interval = self._ledger, self._interval
        evictions = Counter(dict(enumerate(turnover.taken)))
        if -1 not in interval.least_free:
            evictions.subtract(interval.free_pages_used)
        doubtful: set[Page] = set()
        pools = {page: self._state.layout.groups[page.group].pool for page in copies_due}
        for page in copies_due.keys() - turnover.copied:
            pool, is_held = pools[page], copies_due[page]
            # A copy cannot be seen if it lands on equal bits, or is overwritten in the same step.
            evictions[pool] += page in turnover.doubled or page not in turnover.present
            has_lost_original = any(page in pages for pages in turnover.thinned.values())
            if has_lost_original or self._may_have_lost_copy(pool, is_held, list(pools.values())):
                doubtful.add(page)
        surely_evicted: set[Place] = set()
        for pages, lost, is_gone in turnover.overwritten:
            if len(lost) == 1 and any(ledger.is_required(p) and p.block.is_longest for p in pages):
                surely_evicted |= lost
            if any(evictions[pool] > 0 and self._has_free_pages(pool) for pool, _ in lost):
                # The victim may have been an earlier block, whose own page is still free.
                doubtful.update(ledger.pages(b for p in pages for b in p.block.ancestors()))
            if is_gone:  # Of a block that is taken over, the beginning is still there.
                ledger.gone |= {p for p in pages if ledger.excused.get(p) is not Allowance.TAKEOVER}
            self._evict(pages, lost, turnover.taken)
        unexplained = evictions - Counter(pool for pool, _ in surely_evicted)
        for place, pages in turnover.thinned.items():
            if unexplained[place[0]] or place in surely_evicted or not self._is_lru:
                doubtful |= pages
        self._needlessly_lost -= turnover.present
        # A required page that cannot be seen may go with any eviction.
        unseen = ledger.must_hit.keys() - turnover.present if +evictions else set()
        if unseen or doubtful:
            held = self._cache.surely_held()
            ledger.evict(unseen - held - self._needlessly_lost)
            ledger.excuse(doubtful - held, Allowance.DUPLICATE)

    def _has_free_pages(self, pool: int) -> bool:
        """There, or in a lower tier."""
        pools = enumerate(zip(self._state.layout.pools, self._state.polled, strict=True))
        return any(usage.free for i, (its, usage) in pools if i == pool or its.tier != "device")

    def _evict(self, pages: set[Page], lost: Iterable[Place], taken: Sequence[int]) -> None:
        """A page that was overwritten while others were free is still required."""
        had_room = all(taken[pool] <= self._interval.least_free[pool] for pool, _ in lost)
        needless = set(filter(self._ledger.is_required, pages)) if had_room else set()
        self._ledger.evict(pages - needless)
        self._needlessly_lost |= needless
        if not self._is_lru:
            self._ledger.excuse(needless, Allowance.NEEDLESS_EVICTION)

    def _may_have_lost_copy(self, pool: int, is_held: bool, pools: list[int]) -> bool:
        """Whether a commit's copy may have been made, and evicted before it could be seen.

        `pools` has the pool of each copy that is due.
        """
        state, interval, copies = self._state, self._interval, len(pools)
        if not self._is_lru:
            return True
        if interval.least_free[pool] - interval.free_pages_used[pool] >= pools.count(pool):
            return False
        priorities = {seq.request.priority for seq in state.admitted}
        is_by_age = len(priorities) == 1 and not state.settings.max_turns
        has_older = state.polled[pool].cached > interval.newly_idle[pool] + copies
        # Once its request has ended, the original would be free, and so be taken first.
        return (is_held or copies > len(state.rules)) and not (is_by_age and has_older)
