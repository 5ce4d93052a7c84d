"""Mooncake's rows, with the sessions that AIPerf and Dynamo have added to them."""

from dataclasses import dataclass, field
from math import inf
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from kvconform.perf.workloads.formats.reader import LONGEST_REQUEST, Id, Options, Time
from kvconform.perf.workloads.formats.requests import BlockFields, RequestReader
from kvconform.perf.workloads.prompts import Pieces, Prompt, pieces_of
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn

ContextMode = Literal[
    "deltas_without_responses", "deltas_with_responses", "message_array_with_responses"
]
"""AIPerf's names. Deltas extend their session's prompt, and a message array is a whole prompt."""

_SHORTEST_DELAY_MS = 1
"""With no delay at all, a session would run to its end before another got its next turn."""


class _Request(BlockFields):
    harmless: ClassVar = {"type", "request_id", "group_id", "is_restart"}
    session_id: Id | None = None
    context_mode: ContextMode | None = None
    delay: Time | None = Field(None, ge=0, validation_alias=AliasChoices("delay", "delay_ms"))


@dataclass
class _Session:
    mode: str
    last: Turn | None = None
    timestamp: float = -inf
    """The timestamp of its last row that had one."""
    first_tokens: set[int] = field(default_factory=set)
    """The first token of each of its rows."""


class Mooncake(RequestReader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._sessions: dict[str, _Session] = {}

    def read(self, row: Row) -> None:
        request = self.fields(row, _Request)
        pieces = self.blocks(row, request, 512)
        output = request.output_length or 0
        if request.session_id in (None, ""):
            prompt = self.empty_prompt.followed_by(pieces)
            time = self.arrival(row, self.timestamp(row, request))
            self.turns.append(Turn(prompt, output, time))
            return
        name = f"session {request.session_id}"
        session = self._session(row, request, name, pieces)
        prompt = self._history(session).followed_by(pieces)
        if prompt.length > LONGEST_REQUEST:
            raise row.error(f"its session has grown past {LONGEST_REQUEST:,} tokens")
        time = self._time(row, request, session)
        reply = self.new_token() if session.mode == "deltas_without_responses" else 0
        session.last = Turn(prompt, output, time, conversation=name, session=name, reply=reply)
        self.turns.append(session.last)

    def _session(self, row: Row, request: _Request, name: str, pieces: Pieces) -> _Session:
        stated = self.choose(row, "context_mode", request.context_mode, self.options.context_mode)
        mode = stated or "deltas_without_responses"
        session = self._sessions.setdefault(name, _Session(mode))
        if session.mode != mode:
            raise row.error(f"context_mode is {mode}, and earlier in its session {session.mode}")
        first_token = int(pieces[0, 0])
        if not stated and first_token in session.first_tokens:
            raise row.error(
                "it begins with the same id as an earlier row of its session_id, so it may be a "
                "whole prompt. If rows are whole prompts, as Dynamo reads them, pass "
                "--context-mode=message_array_with_responses. If each is added to its session's "
                "prompt, as AIPerf reads them, pass --context-mode=deltas_without_responses."
            )
        session.first_tokens.add(first_token)
        return session

    def _history(self, session: _Session) -> Prompt:
        """What comes before the tokens of the session's next row."""
        last = session.last
        if last is None or session.mode == "message_array_with_responses":
            return self.empty_prompt
        if session.mode == "deltas_with_responses":
            return last.prompt
        return last.prompt.followed_by(pieces_of([last.reply], [last.output]))

    def _time(self, row: Row, request: _Request, session: _Session) -> float:
        """As in AIPerf, a timestamp outranks a delay, and a session's turns keep their order."""
        timestamp, last = self.timestamp(row, request), session.last
        if timestamp is not None:
            if timestamp < session.timestamp:
                self.warn(row, "timestamp goes back within a session, whose rows keep their order")
            session.timestamp = timestamp
        if last is None:
            return self.arrival(row, timestamp)
        if timestamp is None:
            return last.time + max(request.delay or 0, _SHORTEST_DELAY_MS)
        arrival = self.arrival(row, timestamp)
        return arrival if arrival > last.time else last.time + _SHORTEST_DELAY_MS
