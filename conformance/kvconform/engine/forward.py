"""The forward pass: write fingerprints where the manager says, and read them as attention would."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.engine.backend import Backend
from kvconform.engine.errors import Violation
from kvconform.engine.fingerprint import Words, plane_mask
from kvconform.engine.memory import BackendMemory, Memory, Plane, Slots, SuiteMemory
from kvconform.engine.rules import Rule
from kvconform.engine.sequence import Seq
from kvconform.protocol import Capability, Layer

REMEMBERED_STEPS = 14


class Access(NamedTuple):
    """Some positions of one request in one group, with their slots and their right contents."""

    seq: Seq
    positions: Slots
    slots: Slots
    values: Words

    def only(self, chosen: NDArray[np.bool_]) -> "Access":
        return Access(self.seq, self.positions[chosen], self.slots[chosen], self.values[chosen])


class Plan(NamedTuple):
    """One request's part in a step. A paged table is written first, so that a step may share a
    block. A ring or a state is read first, because the step overwrites what it has read."""

    read_before: list[Access]
    written: list[Access]
    read_after: list[Access]


class Write(NamedTuple):
    step: int
    writer: str
    group: int
    access: Access
    is_garbage: bool


class Forward:
    def __init__(
        self, backend: Backend, layers: Sequence[Layer], declared: Collection[Capability]
    ) -> None:
        self._backend, self._layout = backend, backend.layout
        self.rules = [Rule.of(layers[group.layers[0]]) for group in self._layout.groups]
        owned = Capability.TENSORS in declared
        self.memory: Memory = BackendMemory(backend, layers) if owned else SuiteMemory(backend)
        self.step = 0
        self.writes: list[Write] = []
        self._knows_all_writes = True
        self.reads: deque[tuple[int, list[list[Plan]]]] = deque(maxlen=REMEMBERED_STEPS)
        """The latest steps, each with its plans by group."""
        self.bad_read: tuple[str, int, int] | None = None
        """The request, group and page of the read that failed."""

    def run(self, running: Iterable[Seq], granted: Mapping[Seq, range]) -> dict[int, int]:
        """Compute what was granted, and check all running requests.

        Returns how many pages of each pool they were seen to use.
        """
        spans = {seq: granted.get(seq, range(seq.position, seq.position)) for seq in running}
        groups = range(len(self.rules))
        plans = [[self._plan(seq, group, span) for seq, span in spans.items()] for group in groups]
        self.reads.append((self.step, plans))
        # Groups may share memory, so each phase ends for all of them before the next begins.
        for group in groups:
            self.verify(group, [access for plan in plans[group] for access in plan.read_before])
        for group in groups:
            self.write(group, [access for plan in plans[group] for access in plan.written])
        pages: dict[int, list[Slots]] = defaultdict(list)
        for group in groups:
            slots = self.verify(group, [a for plan in plans[group] for a in plan.read_after])
            pages[self._layout.groups[group].pool].append(slots // self.page_width(group))
        return {pool: len(np.unique(np.concatenate(used))) for pool, used in pages.items()}

    def forget_writes(self, keep: int) -> None:
        self._knows_all_writes &= len(self.writes) <= keep
        del self.writes[:-keep]

    def written(self, seq: Seq, group: int, step: range) -> list[Access]:
        return self._plan(seq, group, step).written

    def page_width(self, group: int) -> int:
        return self._layout.pools[self._layout.groups[group].pool].slots_per_page

    def page_count(self, group: int) -> int:
        return self._backend.slot_count(self._layout.groups[group].pool) // self.page_width(group)

    def access(self, seq: Seq, group: int, span: range, slots: Slots | None = None) -> Access:
        """The positions of `span` that have a slot; by default, the slot that the manager names."""
        if slots is None:
            slots = self._backend.slots(seq.name, group, span)
        positions = np.arange(span.start, span.stop)
        access = Access(seq, positions, slots, seq.fingerprints[span.start : span.stop])
        rule = self.rules[group]
        if rule.stride > 1:
            return access.only((positions + 1) % rule.stride == 0)
        if rule.is_state:
            # A state fills its page, which another group may see as many slots.
            width = self.page_width(group)
            page = slots[0] // width * width + np.arange(width)
            return Access(seq, positions.repeat(width), page, access.values.repeat(width))
        return access

    def write(
        self, group: int, accesses: Sequence[Access], writer: str = "", *, garbage: bool = False
    ) -> None:
        """Garbage is what a failed load writes, and any step that builds on one."""
        if not accesses:
            return
        if garbage:
            accesses = [access._replace(values=~access.values) for access in accesses]
        slots, values = _joined(accesses)
        for plane in self.memory.planes(group):
            self.memory.write(plane, slots, values ^ plane_mask(*plane))
        self.writes += [Write(self.step, writer or a.seq.name, group, a, garbage) for a in accesses]

    def verify(self, group: int, accesses: Sequence[Access]) -> Slots:
        if not accesses:
            return np.empty(0, np.int64)
        slots, values = _joined(accesses)
        for plane in self.memory.planes(group):
            found = self.memory.read(plane, slots)
            if (wrong := found != values ^ plane_mask(*plane)).any():
                index = first = int(wrong.argmax())
                for access in accesses:
                    if index < len(access.slots):
                        raise self._explain(group, plane, access, index, found[first])
                    index -= len(access.slots)
        return slots

    def _plan(self, seq: Seq, group: int, step: range) -> Plan:
        rule = self.rules[group]

        def accesses(spans: Iterable[range]) -> list[Access]:
            return [self.access(seq, group, span) for span in spans]

        earlier = rule.reads(step.start)
        if not step:
            return Plan([], [], accesses(earlier))
        if rule.is_state or self._layout.groups[group].ring:
            before, after = accesses(earlier), accesses(rule.reads(step.stop))
        else:
            first = earlier.pop().start if earlier else step.start
            before, after = [], accesses([*earlier, range(first, step.stop)])
        return Plan(before, [a.only(a.positions >= step.start) for a in after], after)

    def _explain(
        self, group: int, plane: Plane, access: Access, index: int, found: np.uint64
    ) -> Violation:
        seq, position, slot = access.seq, int(access.positions[index]), int(access.slots[index])
        page, offset = divmod(slot, self.page_width(group))
        self.bad_read = seq.name, group, page
        expected, origin = self._describe(access.values[index] ^ plane_mask(*plane), slot)
        description, write = self._describe(found, slot)
        overwritten = (
            write is not None
            and slot in write.access.slots
            and write.step >= (self.step if seq.first_step is None else seq.first_step)
        )
        return Violation(
            "KV-2" if overwritten else "KV-1",
            f"{seq.name} reads " + ("a slot that was overwritten" if overwritten else "wrong KV"),
            request=f"{seq}, with {len(seq.tokens)} tokens, of which it reused {seq.hit}",
            position=f"{position} (layer {plane[0]}, {('keys', 'values')[plane[1]]}, "
            f"page {page}, offset {offset}), read in step {self.step}",
            expected=expected if origin else f"KV for its tokens [0, {position + 1})",
            found=description,
        )

    def _describe(self, word: np.uint64, slot: int) -> tuple[str, Write | None]:
        """Say whose KV a word is, and who wrote it; by preference, the last write to `slot`."""
        sightings = [
            (bool(write.access.slots[index] == slot), order, plane, int(index))
            for order, write in enumerate(self.writes)
            for plane in self.memory.planes(write.group)
            for index in np.flatnonzero(write.access.values ^ plane_mask(*plane) == word)
        ]
        if not sightings:
            who = "request" if self._knows_all_writes else "recent request"
            return f"{int(word):#018x}, which no {who} wrote", None
        in_place, order, plane, index = max(sightings)
        write = self.writes[order]
        access = write.access
        elsewhere = "" if in_place else f" to slot {access.slots[index]}"
        what = (
            f"KV of layer {plane[0]} for {access.seq}'s tokens [0, {access.positions[index] + 1})"
        )
        if write.is_garbage:
            what = "garbage"
        return f"{what}, written by {write.writer} in step {write.step}{elsewhere}", write


def _joined(accesses: Sequence[Access]) -> tuple[Slots, Words]:
    if len(accesses) == 1:
        return accesses[0].slots, accesses[0].values
    slots = np.concatenate([access.slots for access in accesses])
    return slots, np.concatenate([access.values for access in accesses])
