"""Plays TokenSpeed's event loop: submits requests, takes plans and reports their results.

The scheduler plans a decode step for every request that has finished its prompt. One that the suite
has not asked for is reported as a step that accepted no token.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenspeed_scheduler import ExecutionEvent, ForwardEvent, RequestSpec, Scheduler

from kvconform import protocol
from kvconform.adapters.tokenspeed import config
from kvconform.adapters.tokenspeed.copies import acknowledgements, copies, page_copy, swapped_out

_Tables = list[NDArray[np.int32]]
"""A request's block tables, by group. A recurrent group's has two entries: the page to read the
state from, or 0, and the page to write it to."""
_UNUSED_TOKEN = 0
"""The last sample of a request that ends. It has no KV, so that no key depends on it."""


@dataclass(eq=False)
class _Request:
    """One submission. The scheduler keeps an id for a while after its request has ended."""

    name: str
    id: str
    tokens: list[int]
    drafts: int = 0
    prompt_length: int = 0
    """0 until the request has been submitted to the scheduler."""
    reserved: int = 0
    computed: int = 0
    owes_sample: bool = False
    """Whether a step has run whose result waits for the token that `append` brings."""
    has_ended: bool = False
    tables: _Tables = field(default_factory=list)


@dataclass
class _Step:
    plan: Any
    tables: dict[_Request, _Tables] = field(default_factory=dict)
    granted: dict[_Request, range] = field(default_factory=dict)


class SchedulerDriver:
    def __init__(self, setup: protocol.Setup) -> None:
        settings = config.scheduler_config(setup)
        self._scheduler = Scheduler(settings)
        self._layout = config.layout(setup, settings)
        self._size, self._decode_width = setup.tokens_per_block, settings.decode_input_tokens
        self._is_state = [layer.kind == "recurrent" for layer in config.layer_groups(setup)]
        self._live: dict[str, _Request] = {}
        self._serial = itertools.count()
        self._steps: deque[_Step] = deque()
        """The steps that are planned and have not run. There are two when steps overlap."""

    def layout(self) -> protocol.Layout:
        return self._layout

    def admit(self, request: protocol.Request) -> protocol.Admission:
        if not self._fits(request.tokens):
            return protocol.Admission.REFUSED
        self._queue(request.id, request.tokens)
        return protocol.Admission.QUEUED

    def _fits(self, prompt: Sequence[int]) -> bool:
        """The runtime's check, without which `submit_requests` raises."""
        return bool(len(prompt) + self._decode_width <= self._scheduler.max_single_request_tokens())

    def _queue(self, name: str, tokens: list[int], drafts: int = 0) -> None:
        self._live[name] = _Request(name, f"{next(self._serial):09}#{name}", tokens, drafts)

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self._live[name].tokens.append(token)
            self._report_sample(self._live[name])

    def propose(self, request: str, drafts: list[int]) -> None:
        self._live[request].tokens += drafts
        self._live[request].drafts = len(drafts)

    def accept(self, request: str, count: int) -> None:
        state = self._live[request]
        del state.tokens[len(state.tokens) - state.drafts + count :]
        state.reserved = min(state.reserved, len(state.tokens))
        state.computed, state.drafts = min(state.computed, len(state.tokens)), 0

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        self._submit(self._live[name] for name in wanted)
        self._steps.append(step := _Step(self._scheduler.next_execution_plan()))
        by_id = {state.id: state for state in self._live.values()}
        for batch in step.plan.forward:
            self._take_rows(step, batch, [by_id[name] for name in batch.request_ids], wanted)
        aborted = [by_id[abort.request_id] for abort in step.plan.aborts]
        for state in aborted:
            self._queue(state.name, state.tokens, state.drafts)
        return protocol.Reservation(
            {state.name: span for state, span in step.granted.items()},
            [state.name for state in aborted],
            [*copies(step.plan, self._size), *self._state_copies(step)],
            suspended=[by_id[name].name for name in swapped_out(step.plan)],
        )

    def _submit(self, states: Iterable[_Request]) -> None:
        """A request arrives only when the suite asks for it, as the scheduler starts it at once."""
        for state in states:
            # Drafts can only be part of a decode step, and so can the token before them.
            prompt = state.tokens[: -state.drafts - 1] if state.drafts else state.tokens
            if not state.prompt_length and self._fits(prompt):
                spec = RequestSpec()
                spec.request_id, spec.tokens, state.prompt_length = state.id, prompt, len(prompt)
                self._scheduler.submit_requests([spec])

    def _take_rows(
        self, step: _Step, batch: Any, states: Sequence[_Request], wanted: Mapping[str, int]
    ) -> None:
        tables = batch.block_tables_arrays()
        starts, lengths, idle = batch.extend_prefix_lens, batch.input_lengths, []
        for row, state in enumerate(states):
            step.tables[state] = [tables[str(group)][row] for group in range(len(tables))]
            if row < len(starts):
                step.granted[state] = range(starts[row], starts[row] + lengths[row])
            elif state.name in wanted:
                step.granted[state] = range(state.reserved, len(state.tokens))
            else:
                idle += [_event(ForwardEvent.ExtendResult, state), _no_more_slots(state)]
        for state, span in step.granted.items():
            state.reserved = span.stop
        self._advance(idle)

    def _state_copies(self, step: _Step) -> list[protocol.Copy]:
        """List the state copies that TokenSpeed's kernels make: from one page to the other."""
        return [
            page_copy(self._size, int(table[0]), int(table[1]))
            for tables in step.tables.values()
            for table in itertools.compress(tables, self._is_state)
            if table[0]
        ]

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        state, positions = self._live[request], np.arange(start, stop)
        tables = self._steps[0].tables.get(state, state.tables) if self._steps else state.tables
        if self._is_state[group]:
            return np.full(len(positions), tables[group][1] * self._size, np.int64)
        pages = tables[group][positions // self._size].astype(np.int64)
        return pages * self._size + positions % self._size

    def computed(self, granted: Mapping[str, range]) -> None:
        step = self._steps.popleft()
        for state, tables in step.tables.items():
            state.tables = tables
        for state, span in step.granted.items():
            state.computed = span.stop
            if span.stop < state.prompt_length:
                self._advance([_event(ForwardEvent.ExtendResult, state)])
            else:
                state.owes_sample = True
                self._report_sample(state)
        self._advance(acknowledgements(step.plan))

    def _report_sample(self, state: _Request) -> None:
        tokens = [*state.tokens, _UNUSED_TOKEN] if state.has_ended else state.tokens
        if state.owes_sample and state.computed < len(tokens) - state.drafts:
            new = tokens[self._scheduler.request_token_size(state.id) : state.computed + 1]
            self._advance([_event(ForwardEvent.ExtendResult, state, tokens=new)])
            state.owes_sample = False

    def release(self, request: str, reason: protocol.Reason) -> None:
        """As in the runtime, a cancelled request ends with `Finish` once its prompt is planned."""
        self.accept(request, 0)
        state = self._live.pop(request)
        state.has_ended = True
        self._report_sample(state)
        finishes = reason != "preempted" and 0 < state.prompt_length <= state.reserved
        self._advance([_event(ForwardEvent.Finish if finishes else ForwardEvent.Abort, state)])

    def _advance(self, events: Iterable[Any]) -> None:
        batch = ExecutionEvent()
        for event in events:
            batch.add_event(event)
        self._scheduler.advance(batch)

    def usage(self) -> list[protocol.Usage]:
        scheduler, (device, host, _) = self._scheduler, self._layout.pools
        in_use, free = scheduler.active_lcm_blocks(), scheduler.empty_lcm_blocks()
        # A page that waits to be written to the host is neither active nor available.
        idle = device.pages - in_use if host.pages else scheduler.available_lcm_blocks()
        on_host = scheduler.host_pool_cached_blocks()
        return [
            protocol.Usage(in_use, idle - free, free),
            protocol.Usage(0, on_host, host.pages - on_host),
            protocol.Usage(0, 0, 0),
        ]

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        """A TokenSpeed event stands for all groups, so it is repeated for each."""
        return [
            protocol.Removed(group, event.block_hashes)
            if event.kind == "BlockRemoved"
            else protocol.Stored(
                group, event.parent_block_hash, event.block_hashes, event.token_ids
            )
            for event in self._scheduler.drain_kv_events()
            for group in range(len(self._layout.groups))
        ]

    def reset(self) -> None:
        """`clear_cache` refuses while pages wait to go to the host. One more plan sends them."""
        self._advance(acknowledgements(self._scheduler.next_execution_plan()))
        if not self._scheduler.clear_cache():
            raise RuntimeError("clear_cache refuses, although no request is live")

    def close(self) -> None:
        """The scheduler holds nothing but memory."""


def _event(kind: Any, state: _Request, **fields: object) -> Any:
    event = kind()
    for name, value in {"request_id": state.id, **fields}.items():
        setattr(event, name, value)
    return event


def _no_more_slots(state: _Request) -> Any:
    """After a step that accepted no token, the next one writes to the same slots."""
    kind = ForwardEvent.UpdateReserveNumTokens
    return _event(kind, state, reserve_num_tokens_in_next_schedule_event=0)
