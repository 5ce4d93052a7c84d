"""Generous bounds on memory: when requests surely fit, and when nothing need have been evicted."""

from collections import Counter
from collections.abc import Collection, Sequence

from kvconform.engine.config import Settings
from kvconform.engine.rules import Rule, blocks_for
from kvconform.engine.sequence import Seq
from kvconform.protocol import Layout

# The state that a step reads, the one that it writes, and a snapshot on its way in or out.
_STATE_PAGES = 3


class Budget:
    def __init__(self, settings: Settings, layout: Layout, rules: Sequence[Rule]) -> None:
        self._settings = settings
        self._layout = layout
        self._rules = rules
        self._allocated = self._sent_below = 0
        self.room = min(
            layout.pools[pool].pages // groups
            for pool, groups in Counter(group.pool for group in layout.groups).items()
        )
        """How many pages each group can have at once."""
        tiers: Counter[str] = Counter()
        for pool in layout.pools:
            tiers[pool.tier] += pool.pages * (pool.tier != "device")
        # A lower tier may hold copies of what the device holds, so their sizes do not add up.
        self._room_below = max(tiers.values()) // len(rules)
        self.capacity = max(self.room, self._room_below)
        """How many pages each group can surely keep cached."""

    @property
    def has_been_short(self) -> bool:
        return self._allocated > self.room

    @property
    def may_have_evicted(self) -> bool:
        return self._allocated > self.capacity

    def spend(self, pages: int) -> None:
        """Each group may have allocated this many pages. None is ever counted as returned."""
        self._allocated += pages

    def overflows_below(self, pages: int) -> bool:
        """Each group sends this many pages down, which may push out others though the device has
        room. What was suspended before may still lie there, cached."""
        self._sent_below += pages
        return 0 < self._room_below < self._sent_below

    def is_ample_for(self, live: Collection[Seq]) -> bool:
        """Whether nothing need be evicted even if these requests are granted all their tokens."""
        extra = 1 + self._settings.traits.spare_pages
        wanted = sum(blocks_for(seq.remaining, self._settings.block) + extra for seq in live)
        return self._allocated + wanted <= self.capacity

    def most_in_use(self, live: Collection[Seq], *, once_granted: bool = False) -> Counter[int]:
        """By pool, the most that these requests may hold now, or once all is granted to them."""
        pages: Counter[int] = Counter()
        for group, rule in zip(self._layout.groups, self._rules, strict=True):
            pages[group.pool] += sum(self._most(seq, rule, once_granted) for seq in live)
        return pages

    def fits(self, live: Collection[Seq]) -> bool:
        needs = self.most_in_use(live, once_granted=True)
        return all(pages <= self._layout.pools[pool].pages for pool, pages in needs.items())

    def can_never_fit(self, seq: Seq) -> bool:
        """Whether some group that keeps every position has too few pages for the prompt alone."""
        blocks = blocks_for(seq.prompt_length, self._settings.block)
        return any(
            rule.keeps_all and blocks > self._layout.pools[group.pool].pages
            for group, rule in zip(self._layout.groups, self._rules, strict=True)
        )

    def _most(self, seq: Seq, rule: Rule, once_granted: bool) -> int:
        block, spare = self._settings.block, self._settings.traits.spare_pages
        if rule.is_state:
            return _STATE_PAGES + spare
        # A manager may take the pages of a whole prompt when it admits it.
        length = len(seq.tokens) if once_granted else max(seq.reserved, seq.prompt_length)
        # Upstream frees no window page of a recurrent model while a snapshot may lie ahead.
        holds_back = seq.last_start < seq.prompt_length and any(r.is_state for r in self._rules)
        settled = min(seq.hit or 0, seq.last_start) if holds_back else seq.last_start
        if seq.was_granted:
            settled = min(settled, seq.position_when_granted)
        settled -= self._settings.max_drafts  # Upstream widens its windows by as much.
        stale = max(0, (settled - rule.recent) // block - blocks_for(rule.sinks, block))
        if not self._settings.traits.sheds_windows:
            stale = 0
        copy = self._may_copy(seq)
        return blocks_for(length, block) - stale + copy + spare

    def _may_copy(self, seq: Seq) -> bool:
        if seq.hit is None:
            return self._settings.partial and self._settings.block > 1
        return seq.first_step is None and seq.last_start % self._settings.block > 0
