"""What a manager may have given up in one call, going by its page counts before and after."""

from collections import Counter
from collections.abc import Sequence

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.protocol import Usage


class UsageModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._state = cache, cache.state

    def observe(self, event: events.Polled) -> None:
        cache = self._cache
        if not self._state.settings.traits.has_pages:
            # Its usage counts the entries of the cache. If none is free, any commit may evict.
            if not all(usage.free for usage in (*event.before, *event.after)):
                cache.ledger.note_possible_eviction(cache.ledger.must_hit)
        elif cache.budget.has_been_short:
            self._excuse_copies(event.before)
            self._excuse_takeovers(event.after)
            if self._may_drop_without_allocating(event):
                cache.note_possible_evictions()
        cache.entry.just_copied.clear()

    def _may_drop_without_allocating(self, event: events.Polled) -> bool:
        """Only `eviction=lru` promises to evict no sooner than a page is needed."""
        is_lru = self._state.settings.traits.eviction == "lru"
        if is_lru or not self._cache.budget.may_have_evicted:
            return False
        return any(
            after.cached < before.cached or after.free > before.free
            for before, after in zip(event.before, event.after, strict=True)
        )

    def _excuse_copies(self, usages: Sequence[Usage]) -> None:
        """A partial block or a state is not committed if there is no page to copy it to."""
        cache, groups = self._cache, self._state.layout.groups
        wanted = Counter(groups[page.group].pool for page in cache.entry.just_copied)
        if any(_available(usages[pool]) < count for pool, count in wanted.items()):
            cache.ledger.excuse(cache.entry.just_copied, Allowance.NO_ROOM_FOR_COPY)

    def _excuse_takeovers(self, usages: Sequence[Usage]) -> None:
        """With no room to copy the page that it has hit, a request may take that page over."""
        cache = self._cache
        if all(_available(usages[group.pool]) for group in self._state.layout.groups):
            return
        for seq in self._state.live.values():
            if seq.may_borrow:
                cache.ledger.excuse(cache.sources_of_copies(seq), Allowance.TAKEOVER)


def _available(usage: Usage) -> int:
    return usage.free + usage.cached
