"""The connector's worker. It moves fingerprints by the connector's picture of each table."""

from collections.abc import Mapping

import numpy as np

from kvconform.engine.connector import Picture, ScriptedConnector
from kvconform.engine.errors import Violation
from kvconform.engine.forward import Access, Forward
from kvconform.engine.recording import Recording
from kvconform.engine.sequence import Seq


class Transfers:
    def __init__(
        self, connector: ScriptedConnector, forward: Forward, recording: Recording, block: int
    ) -> None:
        self._recording = recording
        self._connector, self._forward, self._block = connector, forward, block
        self._groups = range(len(forward.rules))
        self._due: dict[Seq, range] = {}
        """The synchronous loads that come with each request's first step."""
        self._landed: set[Seq] = set()

    def local_hit(self, seq: Seq, told: int) -> int:
        """How much of the hit that the manager has told may be its own."""
        question = self._connector.questions.get(seq.name)
        return question[1] if question and self._connector.offered(*question) else told

    def first_grant(self, seq: Seq, start: int) -> None:
        if (question := self._connector.questions.pop(seq.name, None)) is None:
            message = f"the connector was not asked about {seq}"
            raise Violation("CONN-2", message, request=seq, found=f"a first step from {start}")
        asked, offered = question[0], self._connector.offered(*question)
        for name, ours, theirs in (
            ("scope", seq.scope, asked.scope),
            ("media", list(seq.media), list(asked.media)),
            ("tokens", seq.tokens, list(asked.tokens)),
        ):
            if ours != theirs:
                message = f"the connector is not given {seq}'s {name}"
                raise Violation(
                    "CONN-5", message, expected=f"{ours}"[:200], found=f"{theirs}"[:200]
                )
        if self._connector.is_busy_with(seq.name):
            raise Violation(
                "CONN-6", f"{seq} is granted a step before its load has ended", request=seq
            )
        if start != (expected := offered.stop if offered else seq.hit):
            raise Violation(
                "CONN-2",
                f"{seq} does not begin where its local hit and the connector's tokens end",
                request=f"{seq}, with a local hit of {seq.hit} and {len(offered)} tokens offered",
                expected=f"a first step from {expected}",
                found=f"one from {start}",
            )
        if offered and seq not in self._landed:
            self._due[seq] = offered
        self._landed.discard(seq)

    def before_step(self, granted: Mapping[Seq, range]) -> list[Seq]:
        """Make the synchronous loads. Returns the requests that a failed one spoils."""
        spoiled: list[Access] = []
        for seq, span in granted.items():
            self._check_picture(seq, span)
            if (loaded := self._due.pop(seq, None)) and seq.name in self._connector.failing:
                self._connector.failing.remove(seq.name)
                spoiled += self._fail(seq, loaded)
            elif loaded:
                self._write(seq, loaded)
        return self._spread(spoiled, granted)

    def load_now(self, seq: Seq) -> None:
        if loaded := self._due.pop(seq, None):
            self._write(seq, loaded)

    def land(self, seq: Seq) -> None:
        """An asynchronous load writes its data. The manager does not know yet."""
        self._recording.note("load-writes", seq)
        self._write(seq, self._connector.loads[seq.name])
        self._landed.add(seq)

    def end_load(self, seq: Seq, *, fails: bool) -> range:
        self._recording.note("load-fails" if fails else "load-ends", seq)
        if fails:
            self._fail(seq, self._connector.loads[seq.name])
        else:
            if seq not in self._landed:
                self._write(seq, self._connector.loads[seq.name])
            self._landed.add(seq)
            self._connector.loaded.add(seq.name)
        return self._connector.loads.pop(seq.name)

    def read_for_save(self, seq: Seq, *, ends: bool = False) -> None:
        self._recording.note("save-ends" if ends else "save-reads", seq)
        picture = self._connector.saves[seq.name]
        for group, rule in enumerate(self._forward.rules):
            accesses = [
                self._access(picture, seq, group, span) for span in rule.reads(seq.position)
            ]
            try:
                self._forward.verify(group, accesses)
            except Violation as violation:
                message = f"the save of {seq} reads pages that have been given away"
                raise Violation("CONN-7", message, **violation.finding.details) from violation

    def end_save(self, seq: Seq) -> None:
        self.read_for_save(seq, ends=True)
        del self._connector.saves[seq.name]
        self._connector.saved.add(seq.name)

    def _write(self, seq: Seq, loaded: range, *, garbage_from: int | None = None) -> list[Access]:
        """Write the blocks of these tokens that the request reads. Returns those of group 0."""
        first = loaded.start if garbage_from is None else max(loaded.start, garbage_from)
        picture, written = self._connector.pictures.get(seq.name, Picture()), []
        for group, rule in enumerate(self._forward.rules):
            blocks = sorted(rule.blocks_read(loaded.stop, self._block))
            whole = (range(index * self._block, (index + 1) * self._block) for index in blocks)
            spans = (
                rule.writes(range(max(b.start, first), min(b.stop, loaded.stop))) for b in whole
            )
            written.append([self._access(picture, seq, group, span) for span in spans if span])
            self._forward.write(
                group, written[-1], "the connector", garbage=garbage_from is not None
            )
        return written[0]

    def _fail(self, seq: Seq, loaded: range) -> list[Access]:
        """All but the last block arrives. The store has lost the request's tokens after that."""
        self._write(seq, loaded)
        spoiled = self._write(
            seq, loaded, garbage_from=(loaded.stop - 1) // self._block * self._block
        )
        width = self._forward.page_width(0)
        pages = {int(slot) // width for access in spoiled for slot in access.slots}
        self._connector.failed[seq.name] = sorted(pages)
        self._connector.offers.pop(seq.name, None)
        self._landed.discard(seq)
        return spoiled

    def _spread(self, spoiled: list[Access], granted: Mapping[Seq, range]) -> list[Seq]:
        """What is computed from garbage is garbage. A sharer's window may hold nothing else."""
        tainted: list[Seq] = []
        while readers := [
            seq
            for seq, span in granted.items()
            if seq not in tainted and self._reads_any(seq, span, spoiled)
        ]:
            tainted += readers
            spoiled = []
            for seq in readers:
                written = [self._forward.written(seq, g, granted[seq]) for g in self._groups]
                for group, accesses in enumerate(written):
                    self._forward.write(
                        group, accesses, f"{seq}, after a failed load", garbage=True
                    )
                spoiled += written[0]
        return tainted

    def _reads_any(self, seq: Seq, step: range, spoiled: list[Access]) -> bool:
        return any(
            bad.seq is seq or np.isin(self._forward.access(seq, 0, span).slots, bad.slots).any()
            for bad in spoiled
            for span in self._forward.rules[0].reads(step.start)
        )

    def _check_picture(self, seq: Seq, step: range) -> None:
        """Compare the blocks that the step writes, and those of which the connector has news."""
        picture = self._connector.pictures.get(seq.name, Picture())
        for group, rule in enumerate(self._forward.rules):
            first = picture.news_from.pop(group, step.start) * self._block
            read = (range(max(span.start, first), span.stop) for span in rule.reads(step.start))
            for span in filter(None, (*read, rule.writes(step))):
                used = self._forward.access(seq, group, span)
                if (differ := used.slots != self._access(picture, seq, group, span).slots).any():
                    index = int(differ.argmax())
                    page = f"page {used.slots[index] // self._forward.page_width(group)}"
                    raise self._wrong_picture(picture, seq, group, int(used.positions[index]), page)

    def _access(self, picture: Picture, seq: Seq, group: int, span: range) -> Access:
        width = self._forward.page_width(group)
        blocks, offsets = np.divmod(np.arange(span.start, span.stop), self._block)
        row = np.array([*picture.rows.get(group, ()), -1])
        pages = row[np.minimum(blocks, len(row) - 1)]
        if (unknown := (pages < 0) | (pages >= self._forward.page_count(group))).any():
            position = span[int(unknown.argmax())]
            raise self._wrong_picture(picture, seq, group, position, "a page of the pool")
        return self._forward.access(
            seq, group, span, pages * width + offsets * width // self._block
        )

    def _wrong_picture(
        self, picture: Picture, seq: Seq, group: int, position: int, expected: str
    ) -> Violation:
        block, row = position // self._block, picture.rows.get(group, [])
        return Violation(
            "CONN-3",
            f"the connector's picture of {seq}'s table is not the manager's",
            request=seq,
            position=f"{position} (group {group}, block {block})",
            expected=expected,
            found=f"page {row[block]}" if block < len(row) else f"only {len(row)} blocks",
        )
