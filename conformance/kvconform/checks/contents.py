"""The one rule that no trait weakens: every read finds what computing from scratch would give."""

from collections import deque
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import numpy as np

from kvconform.checks.timeline import BadRead, Logged, timeline
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import plane_mask
from kvconform.driver.state import Access, State
from kvconform.results import Timeline

_Ending = events.Released | events.Requeueing | events.Suspended
_MOST_SLOTS_KEPT = 2**20
_PLANES = "keys", "values", "scales of keys", "scales of values"


def _slots_in(entry: Logged) -> int:
    return sum(len(access.slots) for access in entry.event.accesses)


class _Sighting(NamedTuple):
    """A past write that had the bits which are being explained."""

    step: int
    write: events.Wrote
    access: Access
    layer: int
    position: int
    slot: int


class ContentCheck:
    def __init__(self, state: State, *, remembered: int | None = None) -> None:
        """`remembered` limits the past reads and writes that are kept to explain a failure."""
        self._state = state
        self._writes: deque[Logged] = deque(maxlen=remembered)
        self._reads: deque[Logged] = deque()
        self._slots_in_reads = 0
        self._most_reads = remembered or inf
        self._endings: deque[tuple[tuple[int, str], str]] = deque(maxlen=remembered)
        self._bad_read: BadRead | None = None

    def observe(self, event: events.Wrote | events.Read | events.Beginning | _Ending) -> None:
        step = self._state.step
        match event:
            case events.Beginning():
                self._require_zeros(event)
            case events.Released(seq, reason):
                self._endings.append(((step, seq.name), f"release({seq}, {reason})"))
            case events.Requeueing(seq) | events.Suspended(seq):
                how = "suspended" if isinstance(event, events.Suspended) else "queued again"
                self._endings.append(((step, seq.name), f"{seq} is {how}"))
            case events.Wrote():
                self._writes.append(Logged(step, event))
            case events.Read():
                self._remember(Logged(step, event))
                for plane, found in event.found.items():
                    if found.tobytes() != event.values.tobytes():
                        raise self._explain(event, plane, int((found != event.values).argmax()))

    def timeline(self) -> Timeline | None:
        return timeline(self._state, self._history(), dict(self._endings), self._bad_read)

    def last_holders(self) -> dict[tuple[int, int], str]:
        """By pool and page, the request that last read or wrote there, and the step."""
        groups, widths = self._state.layout.groups, self._state.page_widths
        return {
            (groups[event.group].pool, page): f"{access.seq} in step {step}"
            for step, event in self._history()
            for access in event.accesses
            for page in np.unique(access.slots // widths[event.group]).tolist()
        }

    def _remember(self, read: Logged) -> None:
        """Keep a read, and drop the oldest ones. Each step reads all earlier positions again."""
        self._reads.append(read)
        self._slots_in_reads += _slots_in(read)
        while self._slots_in_reads > _MOST_SLOTS_KEPT or len(self._reads) > self._most_reads:
            self._slots_in_reads -= _slots_in(self._reads.popleft())

    def _history(self) -> list[Logged]:
        return sorted([*self._writes, *self._reads], key=lambda entry: entry.step)

    def _require_zeros(self, event: events.Beginning) -> None:
        seq, slots = event.access.seq, event.access.slots
        for bits in filter(np.any, event.found):
            index = int(np.flatnonzero(bits)[0])
            page = int(slots[index]) // self._state.page_widths[event.group]
            self._bad_read = BadRead(seq.name, event.group, page)
            raise Violation(
                "STATE-1",
                f"{seq} starts at position 0 from a recurrent state that was not zeroed",
                request=seq,
                position=f"0 (group {event.group}, page {page}), read in step {self._state.step}",
                expected="zeros",
                found=self._describe(bits[index], int(slots[index]))[0] or f"{bits[index]:#018x}",
            )

    def _explain(self, read: events.Read, plane: tuple[int, int], index: int) -> Violation:
        seq = [access.seq for access in read.accesses for _ in access.slots][index]
        position = np.concatenate([access.positions for access in read.accesses])[index]
        slot, step, mask = int(read.slots[index]), self._state.step, plane_mask(*plane)
        page, offset = divmod(slot, self._state.page_widths[read.group])
        expected, *_ = self._describe(read.values[index] ^ mask, slot)
        found, writer, written_in = self._describe(read.found[plane][index] ^ mask, slot)
        self._bad_read = BadRead(seq.name, read.group, page, writer, written_in)
        if read.is_save:
            clause, message = "CONN-7", f"the save of {seq} reads pages that have been given away"
        elif written_in >= (seq.first_step or step):
            clause, message = "KV-2", f"{seq} reads a slot that was overwritten"
        else:
            clause, message = "KV-1", f"{seq} reads wrong KV"
        if self._state.config.layers[plane[0]].is_draft:
            message += ", in a layer of the draft model"
        who = "recent request" if self._writes.maxlen else "request"
        return Violation(
            clause,
            message,
            request=f"{seq}, with {len(seq.tokens)} tokens, of which it reused {seq.hit}",
            position=f"{position} (layer {plane[0]}, {_PLANES[plane[1]]}, "
            f"page {page}, offset {offset}), read in step {step}",
            expected=expected or f"KV for its tokens [0, {position + 1})",
            found=found or f"{int(read.found[plane][index] ^ mask):#018x}, which no {who} wrote",
        )

    def _describe(self, bits: np.uint64, slot: int) -> tuple[str, str | None, int]:
        """A description of the bits, who wrote them, and the step in which they did.

        The step is -1 if that write did not touch `slot`.
        """
        sightings = list(self._sightings(bits))
        if not sightings:
            return "", None, -1
        seen = next((seen for seen in sightings if seen.slot == slot), sightings[0])
        owner = seen.access.seq
        writer = seen.write.writer or owner.name
        what = f"KV of layer {seen.layer} for {owner}'s tokens [0, {seen.position + 1})"
        if self._state.config.layers[seen.layer].is_draft:
            what += " and the next"
        if seen.write.is_garbage:
            what = "garbage"
        elsewhere = "" if seen.slot == slot else f" to slot {seen.slot}"
        description = f"{what}, written by {writer} in step {seen.step}{elsewhere}"
        return description, writer, seen.step if slot in seen.access.slots else -1

    def _sightings(self, bits: np.uint64) -> Iterator[_Sighting]:
        """The past writes of these bits, newest first."""
        for step, write in reversed(self._writes):
            assert isinstance(write, events.Wrote)
            for access in reversed(write.accesses):
                for layer, plane in write.planes:
                    for index in np.flatnonzero(access.values ^ plane_mask(layer, plane) == bits):
                        position, slot = int(access.positions[index]), int(access.slots[index])
                        yield _Sighting(step, write, access, layer, position, slot)
