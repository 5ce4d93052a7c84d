"""What a manager asks and tells its connector."""

from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.state import Access, Seq

_OfRequests = events.LookedUp | events.Skipping | events.Released
_Heard = _OfRequests | events.Addressed | events.Reserved | events.Polled


class ConnectorCheck:
    def __init__(self, model: CacheModel) -> None:
        self._state, self._connector = model.state, model.state.connector
        self._ended: list[Seq] = []
        self._earlier_questions: dict[str, object] = {}
        """What the manager had asked the connector before the current call."""

    def observe(self, event: _Heard) -> None:
        match event:
            case events.LookedUp(seq, hit) if not seq.is_looked_up_unseen:
                self._check_local_hit(seq, hit)
            case events.Polled():
                self._earlier_questions = dict(self._connector.questions)
            case events.Skipping(seq, start) if not seq.is_looked_up_unseen:
                self._check_question(seq, start)
                self._check_start(seq, start)
            case events.Addressed(group, access):
                self._check_table(group, access)
            case events.Released(seq, reason) if reason != "preempted":
                self._ended.append(seq)
            case events.Reserved():
                while self._ended:
                    self._check_end(self._ended.pop())

    def _check_local_hit(self, seq: Seq, hit: int) -> None:
        """Check the hit that the connector was told. One from an earlier call may be outdated."""
        question = self._connector.questions.get(seq.name)
        if question is None or question is self._earlier_questions.get(seq.name):
            return
        _, told = question
        if told != hit:
            message = f"the local hit that the connector is told is not the one that {seq} has"
            raise Violation("CONN-2", message, request=seq, expected=hit, found=told)

    def _check_end(self, seq: Seq) -> None:
        if seq.name in self._connector.unfinished and seq.name not in self._state.live:
            message = f"the connector was asked about {seq}, and has not heard of its end"
            raise Violation("CONN-7", message, request=seq)

    def _check_question(self, seq: Seq, start: int) -> None:
        if seq.name not in self._connector.questions:
            message = f"the connector was not asked about {seq}"
            raise Violation("CONN-2", message, request=seq, found=f"a first step from {start}")
        asked, _ = self._connector.questions[seq.name]
        for name, ours, theirs in (
            ("scope", seq.scope, asked.scope),
            ("media", list(seq.media), list(asked.media)),
            ("tokens", seq.tokens, list(asked.tokens)),
        ):
            if ours != theirs:
                given = {"expected": f"{ours}"[:200], "found": f"{theirs}"[:200]}
                raise Violation("CONN-5", f"the connector is not given {seq}'s {name}", **given)

    def _check_start(self, seq: Seq, start: int) -> None:
        if self._connector.is_busy_with(seq.name):
            message = f"{seq} is granted a step before its load has ended"
            raise Violation("CONN-6", message, request=seq)
        offered = self._connector.offered(seq.name)
        expected = offered.stop if offered else seq.hit
        if start != expected:
            raise Violation(
                "CONN-2",
                f"{seq} does not begin where its local hit and the connector's tokens end",
                request=f"{seq}, with a local hit of {seq.hit} and {len(offered)} tokens offered",
                expected=f"a first step from {expected}",
                found=f"one from {start}",
            )

    def _check_table(self, group: int, access: Access) -> None:
        size, width = self._state.block, self._state.page_widths[group]
        tables, blocks = self._connector.tables[access.seq.name], access.positions // size
        differ = access.slots // width != tables.pages(group, blocks)
        if differ.any():
            block, slot = blocks[differ.argmax()], access.slots[differ.argmax()]
            raise tables.mismatch(access.seq.name, group, block, f"page {slot // width}")
