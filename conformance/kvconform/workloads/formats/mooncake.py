"""Mooncake's rows, with the sessions that AIPerf and Dynamo have added to them."""

from collections.abc import Callable, Hashable
from typing import ClassVar, Literal

from kvconform.workloads.formats.reader import (
    LONGEST_REQUEST,
    BlockFields,
    Id,
    Options,
    Reader,
    Turn,
)
from kvconform.workloads.rows import Row

ContextMode = Literal[
    "deltas_without_responses", "deltas_with_responses", "message_array_with_responses"
]
"""AIPerf's names. Deltas extend their session's prompt, and a message array is a whole prompt."""


class _Request(BlockFields):
    harmless: ClassVar = {"type", "request_id"}
    session_id: Id | None = None
    context_mode: ContextMode | None = None


class Mooncake(Reader):
    def __init__(self, options: Options, warn: Callable[[Row, str], None]) -> None:
        super().__init__(options, warn)
        self._modes: dict[str, str] = {}
        self._last: dict[str, Turn] = {}
        self._first_ids: dict[str, Hashable] = {}

    def read(self, row: Row) -> list[Turn]:
        request = self.request(row, _Request)
        turn = Turn(
            self.blocks(row, request, 512), request.input_length, request.output_length or 0
        )
        if request.session_id in (None, ""):
            return [turn]
        session = f"session {request.session_id}"
        stated = self.choose(row, "context_mode", request.context_mode, self.options.context_mode)
        mode = stated or "deltas_without_responses"
        if (earlier := self._modes.setdefault(session, mode)) != mode:
            raise row.error(f"context_mode is {mode}, and earlier in its session {earlier}")
        if mode == "message_array_with_responses":
            return [turn._replace(conversation=session)]
        reply = self.new_name() if mode == "deltas_without_responses" else None
        turn = turn._replace(conversation=session, reply=reply)
        if last := self._last.get(session):
            if not stated and turn.pieces[0][0] == self._first_ids[session]:
                self.warn(
                    row,
                    "it begins as its session_id began, but is added to that session's prompt. If "
                    "rows are whole prompts, pass --context-mode=message_array_with_responses",
                )
            turn = _extend(last, turn)
            if turn.length > LONGEST_REQUEST:
                raise row.error(f"its session has grown past {LONGEST_REQUEST:,} tokens")
        self._first_ids.setdefault(session, turn.pieces[0][0])
        self._last[session] = turn
        return [turn]


def _extend(last: Turn, delta: Turn) -> Turn:
    reply = [(last.reply, last.output)] if last.reply and last.output else []
    length = last.length + sum(size for _, size in reply) + delta.length
    return delta._replace(pieces=[*reply, *delta.pieces], length=length, extends=last)
