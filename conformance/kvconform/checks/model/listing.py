"""Brings the ledger in line with `cached_pages()`: which pages have entered the cache, or left.

A required page that is not listed stays required, unless the spec names a reason for its absence.
The next lookup that needs the page then fails, and says when the page was first missed.
"""

from collections.abc import Sequence
from math import inf

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import Page
from kvconform.driver import events
from kvconform.driver.state import Listed
from kvconform.protocol import Usage

_Attempt = events.Denied | events.Reserved | events.Reverted | events.Released


class ListingModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._state, self._ledger = cache, cache.state, cache.ledger
        self._ever_listed: set[Page] = set()
        # As of the previous list:
        self._usages: Sequence[Usage] = cache.state.polled
        self._attempts = 0
        self._may_have_undone_allocation = False
        """An allocation that failed or was reverted may have evicted any number of pages first."""

    def observe(self, event: events.Listing | _Attempt) -> None:
        match event:
            case events.Denied() | events.Reverted() | events.Reserved([_, *_]):
                self._may_have_undone_allocation = True
            case events.Released(seq) if not seq.first_step:
                self._may_have_undone_allocation = True
            case events.Listing(listed, usages):
                missing = self._note_listed_pages(listed)
                if missing:
                    self._judge_missing_pages(missing, listed, usages)
                self._usages = usages
                self._attempts = self._cache.budget.attempts
                self._may_have_undone_allocation = False

    def _note_listed_pages(self, listed: Listed) -> set[Page]:
        """Returns the required pages that are newly missing from the list."""
        ledger = self._ledger
        followed = ledger.must_hit.keys() & ledger.fingerprints.keys()
        present = {page for page in followed if ledger.fingerprints[page] in listed[page.group]}
        self._ever_listed |= present
        ledger.maybe_evicted -= present
        for page in present & ledger.lost.keys():
            del ledger.lost[page]
        return followed - present - ledger.lost.keys()

    def _judge_missing_pages(
        self, missing: set[Page], listed: Listed, usages: Sequence[Usage]
    ) -> None:
        ledger = self._ledger
        suspects = missing & ledger.maybe_evicted
        # Evicting any one page of a partial block drops the block in all groups. The list may not
        # show which page that was: it may have no fingerprint, or share one with a longer block.
        partial = [page.block for page in suspects if len(page.block.keys) < self._state.block]
        suspects.update(ledger.pages(partial))
        victims: set[Page] = set()
        groups = {page.group for page in suspects}
        for group in groups:
            of_group = {page for page in suspects if page.group == group}
            needed = self._evictions_needed(group, usages)
            # An eviction in one group may drop other groups' pages, so those cannot be counted.
            if needed and (len(groups) > 1 or self._count_evictions(of_group) <= needed):
                victims |= of_group
        ledger.evict(victims | self._useless_without(victims, missing))
        ledger.evict([page for page in missing if self._is_cut_off(page, listed)])
        for page in (missing & ledger.must_hit.keys()) - ledger.excused.keys():
            self._note_loss(page)

    def _evictions_needed(self, group: int, usages: Sequence[Usage]) -> float:
        """The most pages that the group's pool can have needed to evict since the previous list."""
        layout = self._state.layout
        if self._may_have_undone_allocation or not layout.traits.has_pages:
            return inf
        device = layout.groups[group].pool
        sharers = sum(other.pool == device for other in layout.groups)
        granted = (self._cache.budget.attempts - self._attempts) * sharers
        taken = max(granted, usages[device].in_use - self._usages[device].in_use)
        pools = self._last_pools(group)
        if any(usages[pool].free == 0 for pool in pools):
            return inf  # The pool is full, so every page that was evicted has been used.
        return max(0, taken - min(self._usages[pool].free for pool in pools))

    def _last_pools(self, group: int) -> list[int]:
        """The pools from which the group's pages may leave the cache: those of the lowest tier.

        Where no tier was asked for, a pool below the device holds snapshots of states alone.
        """
        layout = self._state.layout
        tiers = [pool.tier for pool in layout.pools]
        lowest = max(tiers, key=["device", "host", "disk"].index)
        goes_below = self._state.config.has_tiers or self._state.rules[group].is_state
        if lowest == "device" or not goes_below:
            return [layout.groups[group].pool]
        if self._cache.budget.has_low_priorities:
            below = [pool for pool, tier in enumerate(tiers) if tier != "device"]
            return [layout.groups[group].pool, *below]
        return [pool for pool, tier in enumerate(tiers) if tier == lowest]

    def _count_evictions(self, pages: set[Page]) -> int:
        """How many of one group's missing pages were evicted in their own right.

        A page may also have gone with a longer sibling, or with an ancestor that it needs.
        """
        ledger = self._ledger
        listed_once = (pages & self._ever_listed) - ledger.excused.keys()
        permanent = {page.block for page in listed_once if ledger.is_needed_by_longer_hits(page)}
        reachable = [page for page in listed_once if permanent.isdisjoint(page.block.ancestors())]
        return sum(page.block.is_longest for page in reachable)

    def _useless_without(self, victims: set[Page], missing: set[Page]) -> set[Page]:
        """The missing pages of other groups that lie at, before or after a victim's block.

        A hit needs every group, so a manager may drop those with the victim.
        """
        useless: set[Page] = set()
        for group in {victim.group for victim in victims}:
            blocks = {victim.block for victim in victims if victim.group == group}
            prefixes = blocks.union(*(block.ancestors() for block in blocks))
            useless.update(
                page
                for page in missing
                if page.group != group
                and (page.block in prefixes or not blocks.isdisjoint(page.block.ancestors()))
            )
        return useless

    def _is_cut_off(self, page: Page, listed: Listed) -> bool:
        """Whether no hit can reach the page, because one before it has rightly left the cache."""
        ledger = self._ledger
        return any(
            ledger.is_needed_by_longer_hits(earlier)
            and earlier not in ledger.must_hit
            and ledger.fingerprints.get(earlier) not in listed[earlier.group]
            for earlier in ledger.pages(page.block.ancestors())
        )

    def _note_loss(self, page: Page) -> None:
        ledger, step = self._ledger, self._state.step
        may_be_eviction = page in ledger.maybe_evicted and page in self._ever_listed
        ledger.maybe_evicted.discard(page)
        if may_be_eviction and self._state.settings.traits.eviction != "lru":
            ledger.excuse([page], Allowance.NEEDLESS_EVICTION)
        if page in self._ever_listed:
            ledger.lost[page] = f"left the cache after step {step}, though its room was not needed"
        else:
            ledger.lost[page] = f"was committed, and was not on the list after step {step}"
