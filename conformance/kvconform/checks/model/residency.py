"""Where the contents of each committed page lie, and what a step has done to them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvconform.checks.model.ledger import Page
from kvconform.checks.model.shadow import Shadow
from kvconform.driver import events
from kvconform.driver.fingerprints import Fingerprints, plane_mask
from kvconform.driver.state import Seq, State
from kvconform.protocol import Capability

Place = tuple[int, int]
"""A pool and a page."""


class Overwrite(NamedTuple):
    pages: set[Page]
    places: set[Place]
    is_gone: bool
    """Whether it is certain that no slot has their contents now, or is about to."""


@dataclass
class Turnover:
    """What one step, with the copies before it, has done."""

    taken: list[int]
    """By pool, how many pages have passed to a new owner."""
    overwritten: list[Overwrite] = field(default_factory=list)
    """The pages that have lost every place."""
    thinned: dict[Place, set[Page]] = field(default_factory=lambda: defaultdict(set))
    """The places that were lost by pages which have another, unless they have just moved down."""
    present: set[Page] = field(default_factory=set)
    copied: set[Page] = field(default_factory=set)
    """Those that have a new place, which no request has computed."""
    doubled: set[Page] = field(default_factory=set)
    """Those that have several, or one that a request has just computed."""


class Residency:
    def __init__(self, state: State) -> None:
        self._state = state
        self._shadows: list[Shadow] = []
        self._masks = [plane_mask(group.layers[0], 0) for group in state.layout.groups]
        self._pages: dict[int, set[Page]] = defaultdict(set)
        """By the bits of their last slot."""
        self._states_read: set[tuple[Seq, int, int]] = set()
        self._computed: list[Fingerprints] = []
        """What this step has written."""

    def follow(self, seq: Seq, page: Page) -> bool:
        """False if the page cannot be seen, as when a compressed layer has no entry in it."""
        stride, start = self._state.rules[page.group].stride, page.block.index * self._state.block
        if not (self._state.sees_memory and (length := len(page.block.keys) // stride * stride)):
            return False
        self._pages[int(seq.fingerprints[start + length - 1] ^ self._masks[page.group])].add(page)
        return True

    def observe(self, event: events.Read | events.Wrote | events.Copied | events.Emptied) -> None:
        match event:
            case _ if not self._state.sees_memory:
                pass
            case events.Read(group, accesses) if self._state.rules[group].is_state:
                self._states_read.update((a.seq, group, int(a.slots[0])) for a in accesses)
            case events.Wrote():
                self._write(event)
            case events.Copied(copies, in_place):
                for copy in copies:
                    pool = copy.pool if copy.target_pool is None else copy.target_pool
                    if copy.source is not None:  # The step then writes where it has cleared.
                        target = self._shadows[pool]
                        make = target.move if in_place else target.copy
                        make(self._shadows[copy.pool], copy.source, copy.target, copy.count)
            case events.Emptied():
                self._pages.clear()

    def end_step(self, memory: Sequence[Fingerprints], is_wanted: bool) -> Turnover | None:
        state, turnover = self._state, None
        if not self._shadows:
            pools = zip(memory, state.layout.pools, strict=True)
            self._shadows = [Shadow(found, p.slots_per_page, state.block) for found, p in pools]
        taken = [
            shadow.catch_up(found) for shadow, found in zip(self._shadows, memory, strict=True)
        ]
        if is_wanted and self._pages and any(taken):
            turnover = self._turnover(taken)
        for shadow in self._shadows:
            shadow.end_step()
        self._states_read.clear()
        self._computed.clear()
        return turnover

    def _write(self, write: events.Wrote) -> None:
        state, group = self._state, write.group
        rule, shadow = state.rules[group], self._shadows[state.layout.groups[group].pool]
        for seq, positions, slots, values in write.accesses:
            if rule.is_state:
                # In its first step a request may go on from a copy that cannot be seen.
                is_own = not seq.may_borrow and (seq, group, int(slots[0])) in self._states_read
                entered = slots[:0] if is_own else slots[:1]
            else:
                is_first = positions % state.block < rule.stride
                if seq.may_borrow:  # It may go on in a partly matched block.
                    is_first[:1] = True
                entered = slots[is_first]
            self._computed.append(values ^ self._masks[group])
            shadow.write(state.memory_rows[group], slots, self._computed[-1], entered)

    def _turnover(self, taken: list[int]) -> Turnover:
        wanted, turnover = np.fromiter(self._pages, np.uint64), Turnover(taken)
        before, after = self._locate(wanted, before=True), self._locate(wanted, before=False)
        computed = {bits for values in self._computed for bits in values.tolist()}
        for bits in before.keys() | after.keys():
            pages, places, now = self._pages[bits], before[bits], after[bits]
            kept = {(pool, page) for pool, page in now if not self._shadows[pool].is_entered(page)}
            turnover.present |= pages if now else set()
            turnover.copied |= pages if kept - places and bits not in computed else set()
            turnover.doubled |= pages if len(now) > 1 or bits in computed else set()
            if places and not kept:
                is_gone = not (now or self._state.has_writes_ahead or self._may_lie_unseen(bits))
                turnover.overwritten.append(Overwrite(pages, places, is_gone))
            elif all(self._state.layout.pools[pool].tier == "device" for pool, _ in kept - places):
                for place in places - kept:
                    turnover.thinned[place] |= pages
        return turnover

    def _locate(self, wanted: Fingerprints, *, before: bool) -> dict[int, set[Place]]:
        places: dict[int, set[Place]] = defaultdict(set)
        for pool, shadow in enumerate(self._shadows):
            for bits, page in shadow.locate(wanted, before=before):
                places[bits].add((pool, page))
        return places

    def _may_lie_unseen(self, bits: int) -> bool:
        """A backend's own copy or load cannot be seen if it lands on equal bits."""
        state, pages = self._state, self._pages[bits]
        is_copied = any(state.rules[g].is_state or len(b.keys) < state.block for b, g in pages)
        is_hidden = Capability.TENSORS in state.capabilities and (is_copied or state.config.store)
        return is_hidden and any(shadow.holds(bits) for shadow in self._shadows)
