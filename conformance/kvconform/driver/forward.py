"""The forward pass: write fingerprints where the manager says, and read them as attention would."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kvconform.driver.backend import Backend
from kvconform.driver.draft_model import DraftModel
from kvconform.driver.events import Beginning, Read, Wrote
from kvconform.driver.fingerprints import Fingerprints, plane_mask
from kvconform.driver.memory import BackendMemory, Plane, SuiteMemory
from kvconform.driver.state import Access, Grants, Seq, Slots, State
from kvconform.protocol import Capability, Copy, Layer


class Plan(NamedTuple):
    """One request's part in a step. A paged table is written first, so that a step may share a
    block. A ring or a state is read first, because the step overwrites what it has read."""

    read_before: list[Access]
    written: list[Access]
    read_after: list[Access]


class Forward:
    def __init__(self, state: State, backend: Backend, draft_model: DraftModel) -> None:
        self._state, self._backend, self._draft_model = state, backend, draft_model
        layers = state.config.layers
        owned = Capability.TENSORS in state.capabilities or state.config.books_only
        self.memory = BackendMemory(backend, layers) if owned else SuiteMemory(backend, layers)
        self._models = [_by_model(planes, layers) for planes in self.memory.planes]
        """By group, the planes of the target model and those of any draft model."""

    def run(self, running: Iterable[Seq], granted: Grants) -> dict[int, int]:
        """Compute what was granted, and read for all. Returns the pages read in each pool."""
        spans = {seq: granted.get(seq, range(seq.position, seq.position)) for seq in running}
        groups = range(len(self._state.rules))
        plans = [[self.plan(seq, group, span) for seq, span in spans.items()] for group in groups]
        # Groups may share memory, so each phase ends for all of them before the next begins.
        for group in groups:
            self.read(group, [access for plan in plans[group] for access in plan.read_before])
            if self._state.rules[group].is_state and self._state.settings.traits.clears_states:
                self._read_first_states(group, {s: granted[s] for s in spans if s in granted})
        for group in groups:
            self.write(group, [access for plan in plans[group] for access in plan.written])
        pages: dict[int, set[int]] = defaultdict(set)
        for group, width in enumerate(self._state.page_widths):
            slots = self.read(group, [a for plan in plans[group] for a in plan.read_after])
            pages[self._state.layout.groups[group].pool].update((slots // width).tolist())
        return {pool: len(used) for pool, used in pages.items()}

    def run_in_turn(
        self, running: Sequence[Seq], granted: Grants, copies: Sequence[Copy]
    ) -> dict[int, int]:
        """As `run`, but with one pass for each request. A copy follows the pass that it names."""
        for seq, span in granted.items():
            if seq in running:
                self.run([seq], {seq: span})
            self.copy([copy for copy in copies if copy.after == seq.name])
        return self.run([seq for seq in running if seq not in granted], {})

    def copy(self, copies: Sequence[Copy]) -> None:
        if copies:
            self.memory.apply(copies)

    def plan(self, seq: Seq, group: int, step: range) -> Plan:
        def accesses(spans: Iterable[range]) -> list[Access]:
            return [self.access(seq, group, span) for span in spans]

        rule = self._state.rules[group]
        earlier = rule.reads(step.start, seq.hit or 0)
        if not step:
            return Plan([], [], accesses(earlier))
        if rule.is_state and seq.drafts:  # Any of these may turn out to be the last.
            before, after = accesses(earlier), accesses(range(p, p + 1) for p in step)
        elif rule.is_state or self._state.layout.groups[group].ring:
            before, after = accesses(earlier), accesses(rule.reads(step.stop, seq.hit or 0))
        else:
            first = earlier.pop().start if earlier else step.start
            before, after = [], accesses([*earlier, range(first, step.stop)])
        return Plan(before, [a.only(a.positions >= step.start) for a in after], after)

    def access(self, seq: Seq, group: int, span: range, slots: Slots | None = None) -> Access:
        """The positions of `span` that have a slot; by default, the slot that the manager names."""
        if slots is None:
            slots = self._backend.slots(seq.name, group, span)
        positions = np.arange(span.start, span.stop)
        access = Access(seq, positions, slots, seq.fingerprints[span.start : span.stop])
        rule, width = self._state.rules[group], self._state.page_widths[group]
        if rule.stride > 1:
            return access.only((positions + 1) % rule.stride == 0)
        if rule.is_state:
            # A state fills its page, which another group may see as many slots.
            page = slots[0] // width * width + np.arange(width)
            return Access(seq, positions.repeat(width), page, access.values.repeat(width))
        return access

    def write(
        self, group: int, accesses: Sequence[Access], writer: str = "", *, garbage: bool = False
    ) -> None:
        """Write the fingerprints, or with `garbage` their complements, as a failed load does."""
        for is_draft, planes in self._models[group] if accesses else ():
            written = self._of_draft_model(accesses) if is_draft else accesses
            if garbage:
                written = [access._replace(values=~access.values) for access in written]
            slots, values = _joined(written)
            for plane in planes:
                self.memory.write(plane, slots, values ^ plane_mask(*plane))
            self._state.emit(Wrote(group, written, writer, garbage, planes))

    def read(self, group: int, accesses: Sequence[Access], *, is_save: bool = False) -> Slots:
        slots = np.empty(0, np.int64)
        for is_draft, planes in self._models[group] if accesses else ():
            wanted = self._of_draft_model(accesses) if is_draft else accesses
            slots, values = _joined(wanted)
            found = {plane: self.memory.read(plane, slots) ^ plane_mask(*plane) for plane in planes}
            if is_draft:
                found = {plane: self._draft_model.meaning_of(bits) for plane, bits in found.items()}
            self._state.emit(Read(group, wanted, slots, values, found, is_save))
        return slots

    def _of_draft_model(self, accesses: Sequence[Access]) -> list[Access]:
        return [access._replace(values=self._draft_model.expected(access)) for access in accesses]

    def _read_first_states(self, group: int, granted: Grants) -> None:
        for seq, span in granted.items():
            if 0 in span:
                access = self.access(seq, group, span[-1:])
                found = [self.memory.read(p, access.slots) for p in self.memory.planes[group]]
                self._state.emit(Beginning(group, access, found))


def _by_model(planes: Sequence[Plane], layers: Sequence[Layer]) -> list[tuple[bool, list[Plane]]]:
    """Split the planes between the target model and any draft model, as `(is_draft, planes)`."""
    target = [(layer, plane) for layer, plane in planes if not layers[layer].is_draft]
    draft = [(layer, plane) for layer, plane in planes if layers[layer].is_draft]
    return [(is_draft, own) for is_draft, own in ((False, target), (True, draft)) if own]


def _joined(accesses: Sequence[Access]) -> tuple[Slots, Fingerprints]:
    if len(accesses) == 1:
        return accesses[0].slots, accesses[0].values
    slots = np.concatenate([access.slots for access in accesses])
    return slots, np.concatenate([access.values for access in accesses])
