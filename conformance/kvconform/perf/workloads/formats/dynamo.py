"""Dynamo's request trace: events, of which each `request_end` is a request with a whole prompt."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from kvconform.driver.rules import blocks_for
from kvconform.perf.workloads.formats.reader import (
    SEVERAL_MODELS,
    Fields,
    Id,
    Length,
    Options,
    PromptLength,
    Reader,
    Time,
    block_pieces,
)
from kvconform.perf.workloads.prompts import Prompt
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn

_WITHOUT_PROMPT = ("request_payload", "tool_start", "tool_end", "tool_error")


class _Replay(Fields):
    trace_block_size: PromptLength
    input_length: PromptLength
    input_sequence_hashes: list[Id]


class _Request(Fields):
    harmless: ClassVar = {
        *("x_request_id", "input_tokens", "cached_tokens", "kv_hit_rate", "queue_depth", "worker"),
        *("prefill_wait_time_ms", "prefill_time_ms", "ttft_ms", "total_time_ms", "avg_itl_ms"),
        *("kv_transfer_estimated_latency_ms", "finish_reason_metadata"),
    }
    request_id: Id
    model: str | None = None
    request_received_ms: Time
    output_tokens: Length | None = None
    replay: _Replay | None = None


class _AgentContext(BaseModel):
    session_id: Id


class _RequestEnd(Fields):
    harmless: ClassVar = {"event_type", "event_time_unix_ms", "event_source"}
    schema_name: Literal["dynamo.request.trace.v1"] = Field(alias="schema")
    agent_context: _AgentContext | None = None
    request: _Request


def event_in(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Dynamo's file sinks wrap each event in an object with the time of writing."""
    event = fields.get("event", fields)
    return event if isinstance(event, dict) and "event_type" in event else None


class Dynamo(Reader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.has_timestamps = True
        self._block: int | None = None
        self._models: set[str] = set()

    def read(self, row: Row) -> None:
        row = row._replace(fields=event_in(row.fields) or {})
        event_type = row.fields["event_type"]
        if event_type in _WITHOUT_PROMPT:
            return
        if event_type != "request_end":
            self.warn(row, f"events of the type {event_type!r:.60} are ignored")
            return
        event = self.fields(row, _RequestEnd)
        request = event.request
        self.warn_of_unread(row, request)
        self.require_unique(row, "request_id", request.request_id)
        if request.model:
            self._models.add(request.model)
        if len(self._models) > 1:
            self.warn(row, SEVERAL_MODELS)
        if request.replay is None:
            raise row.error("the request has no `replay`, which holds the hashes of its prompt")
        prompt = self._prompt(row, request.replay)
        output = request.output_tokens or 0
        conversation = f"session {event.agent_context.session_id}" if event.agent_context else None
        # An event is written when its request ends, so the file is not in the order of arrival.
        self.turns.append(Turn(prompt, output, request.request_received_ms, conversation))

    def _prompt(self, row: Row, replay: _Replay) -> Prompt:
        self.warn_of_unread(row, replay)
        block, length = replay.trace_block_size, replay.input_length
        self.choose(row, "trace_block_size", block, self.options.hash_block)
        if self._block not in (None, block):
            raise row.error(
                f"trace_block_size is {block}, and earlier {self._block}. The hashes of one size "
                "say nothing about those of another, so replay each size on its own."
            )
        self._block = block
        hashes, needed = replay.input_sequence_hashes, blocks_for(length, block)
        if len(hashes) != needed:
            raise row.error(
                f"{length} tokens take {needed} input_sequence_hashes of {block}, not {len(hashes)}"
            )
        tokens = [self.vocabulary[name] for name in hashes]
        pieces = block_pieces(tokens, block, length, rest=self.new_token())
        return self.empty_prompt.followed_by(pieces)
