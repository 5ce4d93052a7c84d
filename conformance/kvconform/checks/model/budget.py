"""Generous bounds on memory: when requests surely fit, and when nothing need have been evicted."""

from collections import Counter
from collections.abc import Collection
from math import inf

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.driver.rules import Rule, blocks_for
from kvconform.driver.state import Seq, State
from kvconform.protocol.messages import DEFAULT_PRIORITY

# The state that a step reads, the one that it writes, and a snapshot on its way in or out.
_STATE_PAGES = 3


class Budget:
    def __init__(self, state: State, allowances: Allowances) -> None:
        self._state, self._settings = state, state.settings
        traits = state.settings.traits
        applies = {
            Allowance.SPARE_PAGES: traits.spare_pages,
            Allowance.KEEPS_WINDOWS: not traits.sheds_windows,
            Allowance.HELD_BACK_WINDOWS: state.config.has_state,
            Allowance.DRAFT_WINDOWS: state.config.max_drafts,
        }
        self.allowed = [a for a in applies if applies[a] and allowances.has(a)]
        """The allowances under which this manager's requests may hold more pages."""
        self.spent = 0
        """The most pages that each group can have allocated so far. Frees are not subtracted."""
        self.attempts = 0
        """Like `spent`, but a page counts again at every call that may allocate it."""
        self._has_run_out = self._has_overflowed = False
        self._sent_below = 0
        tiers: Counter[str] = Counter()
        for pool in state.layout.pools:
            if pool.tier != "device" and state.config.has_tiers:
                tiers[pool.tier] += pool.pages
        # A lower tier may hold copies of what the device holds, so their sizes do not add up.
        self._room_below = max(tiers.values(), default=0) // len(state.rules)
        self.capacity = max(self._state.room, self._room_below) if traits.has_pages else inf
        """How many pages each group can surely keep cached."""
        self.has_low_priorities = False
        """Whether some page may leave the cache from any tier, without being offloaded."""

    @property
    def has_been_short(self) -> bool:
        """Whether the device may ever have been full. A lower tier may have kept its victims."""
        return self.may_have_evicted or self.spent > self._state.room

    @property
    def may_have_evicted(self) -> bool:
        """Whether a page may ever have left the cache for want of room."""
        return self._has_run_out or self._has_overflowed or self.spent > self.capacity

    def admit(self, seq: Seq) -> None:
        """Note a request's priorities. If one is too low to offload, lower tiers stop counting."""
        priorities = [seq.request.priority]
        for item in seq.request.retention:
            priorities += [item.priority, DEFAULT_PRIORITY] if item.seconds else [item.priority]
        if self._state.config.setting("block_reuse_config.swa_endpoint_rewind_tokens"):
            priorities.append(0)  # Under that setting, window pages may have the priority 0.
        is_low = min(priorities) < self._state.config.least_offloaded_priority
        if is_low and self._room_below:
            self.capacity = self._state.room
            self.has_low_priorities = True

    def run_out(self) -> None:
        self._has_run_out = True

    def send_below(self, pages: int) -> None:
        """A suspension moves this many pages of each group to a lower tier. That may evict pages
        there, even while the device has room."""
        self._sent_below += pages
        self._has_overflowed |= 0 < self._room_below < self._sent_below

    def is_ample_for(self, live: Collection[Seq]) -> bool:
        """Whether nothing need be evicted even if these requests are granted all their tokens."""
        extra = 1 + self._settings.traits.spare_pages
        lengths = [max(len(seq.tokens), seq.longest) - seq.reserved for seq in live]
        wanted = sum(blocks_for(length, self._settings.block) + extra for length in lengths)
        return not self.may_have_evicted and self.spent + wanted <= self.capacity

    def most_in_use(self, allowed: Collection[Allowance]) -> Counter[int]:
        """By pool, the most that the requests may hold now."""
        return self._by_pool(self._holders(), allowed, once_granted=False)

    def most_needed(self, newcomer: Seq | None, without: Collection[Seq] = ()) -> Counter[int]:
        """By pool, the most that the requests may hold once all their tokens are granted.

        The `newcomer` is counted too, and those in `without` only while they cannot be ended.
        """
        # A request's pages may be held until its pending step has run, or its transfer has ended.
        busy = {seq for step in self._state.pending for seq in step.granted}
        busy.update(seq for seq in without if self._state.connector.is_busy_with(seq.name))
        seqs = self._holders() - (set(without) - busy)
        if newcomer:
            seqs.add(newcomer)
        return self._by_pool(seqs, self.allowed, once_granted=True)

    def fits(self, newcomer: Seq | None = None, without: Collection[Seq] = ()) -> bool:
        needs = self.most_needed(newcomer, without)
        return all(pages <= self._state.layout.pools[pool].pages for pool, pages in needs.items())

    def can_never_fit(self, seq: Seq) -> bool:
        """Whether some group that keeps every position has too few pages for the prompt alone."""
        blocks = blocks_for(seq.prompt_length, self._settings.block)
        return any(
            rule.keeps_all and blocks > self._state.layout.pools[group.pool].pages
            for group, rule in zip(self._state.layout.groups, self._state.rules, strict=True)
        )

    def _holders(self) -> set[Seq]:
        return {*self._state.holders(), *self._state.ended_in_step}

    def _by_pool(
        self, seqs: Collection[Seq], allowed: Collection[Allowance], *, once_granted: bool
    ) -> Counter[int]:
        pages: Counter[int] = Counter()
        state = self._state
        for index, (group, rule) in enumerate(zip(state.layout.groups, state.rules, strict=True)):
            blocks = sum(self._most(seq, rule, allowed, once_granted) for seq in seqs)
            pages[group.pool] += blocks * state.pages_per_block[index]
        return pages

    def _most(
        self, seq: Seq, rule: Rule, allowed: Collection[Allowance], once_granted: bool
    ) -> int:
        """The most blocks that one request may hold in one group."""
        spare = self._settings.traits.spare_pages if Allowance.SPARE_PAGES in allowed else 0
        if rule.is_state:
            drafts = self._settings.max_drafts
            # A step with drafts has a state after each, and one after the token before them.
            for_drafts = drafts + 1 if drafts else 0
            return _STATE_PAGES + spare + for_drafts
        # A manager may take the pages of all a request's tokens when it looks the request up.
        is_whole = once_granted or seq.hit is None
        length = len(seq.tokens) if is_whole else max(seq.reserved, seq.length_when_looked_up)
        length = max(length, seq.longest)
        needed = blocks_for(length, self._settings.block) - self._stale(seq, rule, allowed)
        return needed + self._may_copy(seq) + spare

    def _stale(self, seq: Seq, rule: Rule, allowed: Collection[Allowance]) -> int:
        """How many window pages the request must have given back, allowing one step's delay."""
        if rule.keeps_all or Allowance.KEEPS_WINDOWS in allowed:
            return 0
        settled, block = seq.last_start, self._settings.block
        if Allowance.HELD_BACK_WINDOWS in allowed and seq.last_start < seq.prompt_length:
            settled = min(settled, seq.hit or 0)
        if seq.position_when_granted is not None:
            settled = min(settled, seq.position_when_granted)
        # Drafts may yet be rewound.
        settled -= self._settings.max_drafts if Allowance.DRAFT_WINDOWS in allowed else seq.drafts
        return max(0, (settled - rule.recent) // block - blocks_for(rule.sinks, block))

    def _may_copy(self, seq: Seq) -> bool:
        """Whether the request may hold both a shared partial block and its own copy of it."""
        if seq.hit is None:
            return self._settings.partial and self._settings.block > 1
        if seq.shares_last_block:
            return seq.position % self._settings.block > 0
        return seq.first_step is None and seq.last_start % self._settings.block > 0
