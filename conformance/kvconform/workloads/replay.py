"""Serves a trace's requests from a manager, one at a time, and counts what is reused."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvconform.engine.backend import Backend
from kvconform.engine.config import Config
from kvconform.engine.connector import ScriptedConnector
from kvconform.engine.engine import PATIENCE
from kvconform.engine.errors import NoVerdict, Violation
from kvconform.engine.subject import Subject
from kvconform.protocol import Admission, Request
from kvconform.workloads.contents import ContentCheck
from kvconform.workloads.formats import Turn
from kvconform.workloads.trace import Trace

_GENERATED = 0
"""The token that is sampled. A trace does not say what a reply was, so no prompt has this one."""


@dataclass
class Totals:
    requests: int = 0
    input_tokens: int = 0
    reused_tokens: int = 0
    refused_requests: int = 0
    """Those for which the manager found no room. They count as reusing nothing."""

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(1, self.input_tokens)


class Replay:
    def __init__(self, subject: Subject, config: Config, *, check: bool, decode: bool) -> None:
        declared = subject.declaration.capabilities
        setup = config.setup(subject, ScriptedConnector(), None)
        setup = replace(setup, books_only=not check, padded_states=True)
        try:
            self._backend = Backend(subject.implementation, declared, setup)
        except Violation as refusal:  # The settings are the user's, so it may be right to refuse.
            raise NoVerdict(f"no manager with these settings: {refusal.finding.message}") from None
        self._contents = ContentCheck(self._backend, config, declared) if check else None
        self._chunk: int = config.llm_args["max_num_tokens"]
        self._decode = decode

    def run(self, trace: Trace, turns: Iterable[Turn]) -> Totals:
        totals = Totals()
        for turn in turns:
            totals.requests += 1
            name = f"request-{totals.requests}"
            request = Request(name, trace.tokens(turn), conversation=turn.conversation)
            hit = self._serve(request, turn.output if self._decode else 0)
            totals.input_tokens += turn.length
            totals.reused_tokens += hit or 0
            totals.refused_requests += hit is None
        self._backend.call("close")
        return totals

    def _serve(self, request: Request, output: int) -> int | None:
        """The request's hit, or `None` if it could not run to its end."""
        name, length = request.id, len(request.tokens)
        answer = self._backend.admit(request)
        if answer is Admission.REFUSED:
            return None
        if self._contents:
            self._contents.begin(request)
        step = self._step(name, None if answer is Admission.QUEUED else answer, length)
        hit = step.start if step else None
        # The last token that is sampled is never computed.
        while step and step.stop < len(request.tokens) + max(0, output - 1):
            if step.stop == length:
                length += 1
                self._backend.call("append", {name: _GENERATED})
                if self._contents:
                    self._contents.append(_GENERATED)
            step = self._step(name, step.stop, length)
        self._backend.call("release", name, "finished" if step else "aborted")
        return hit if step else None

    def _step(self, name: str, start: int | None, length: int) -> range | None:
        """Compute some tokens from `start` on, which is unknown while the request is queued."""
        if start is not None and start >= length:
            raise Violation("REUSE-2", f"{name} reuses {start} of its {length} tokens")
        for _ in range(PATIENCE):
            reservation = self._backend.reserve({name: min(self._chunk, length - (start or 0))})
            span = reservation.granted.get(name)
            if span and (start not in (None, span.start) or span.stop > length):
                expected = f"a range from {start} to at most {length}"
                message = f"{name} is granted positions that are not its next"
                raise Violation("CALL-2", message, expected=expected, found=span)
            if self._contents:
                self._contents.run(reservation.copies, span)
            self._backend.call("computed", reservation.granted)
            if name in reservation.preempted:  # It is alone, so there will never be more room.
                return None
            if span:
                return span
        return None
