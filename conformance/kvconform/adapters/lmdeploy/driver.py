"""Makes the calls of LMDeploy's engine loop on its scheduler, for the suite's batches.

The scheduler would start every waiting sequence. So the adapter keeps them in the stopped state, in
which their blocks can still be evicted, and activates one at a time with its own token budget.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from lmdeploy.pytorch.engine.inputs_maker import LongContextChunker
from lmdeploy.pytorch.messages import MessageStatus, UpdateTokenMode
from lmdeploy.pytorch.multimodal.data_type import MultiModalData
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.adapters.lmdeploy.build import new_engine, new_inputs_maker
from kvconform.adapters.lmdeploy.pools import Pools, Table


@dataclass
class _Request:
    admitted: protocol.Request
    seq: Any
    position: int = 0
    """Where its last grant ended, or 0 while it is queued."""
    is_decoding: bool = False
    output: list[int] = field(default_factory=list)
    """The accepted drafts and the sampled token. A sequence takes them with its next drafts."""
    drafts: list[int] = field(default_factory=list)

    def pass_output(self) -> None:
        mode = UpdateTokenMode.DECODE if self.is_decoding else UpdateTokenMode.PREFILL
        drafts = np.array(self.drafts, np.int64)
        self.seq.update_token_ids(self.output, draft_token_ids=drafts, mode=mode)
        self.output = []

    def has_kept_its_place(self, grant: range | None) -> bool:
        """A preempted sequence keeps its place until its blocks are needed, or it finds a hit."""
        return grant.start == self.position if grant else bool(self.seq.num_blocks)


class _Step(NamedTuple):
    prefills: list[Any]
    tables: dict[str, Table]
    """The block tables that the step was sent with. Later reservations do not change them."""


class Driver:
    def __init__(self, setup: protocol.Setup) -> None:
        self._maker = new_inputs_maker(setup)
        self._scheduler, self._strategy = self._maker.scheduler, self._maker.engine_strategy
        self._ahead = self._strategy.get_prealloc_size(True)
        self._pools = Pools(setup, self._scheduler)
        self._requests: dict[str, _Request] = {}
        self._session_ids = itertools.count()
        self._steps: deque[_Step] = deque()
        """The steps that are reserved and have not run. There are two while the loop prefetches."""
        self._saves: list[protocol.Copy] = []
        """The copies that save the last step's checkpoints. The next reservation lists them."""

    def layout(self) -> protocol.Layout:
        config = self._scheduler.cache_config
        spare_tokens = self._ahead + self._strategy.get_num_decode_tokens() - 1
        traits = protocol.Traits(
            publishes="computed" if self._scheduler.is_ssm else "reserved",
            reuses_generated=not self._scheduler.is_ssm,
            hit_granularity=config.block_size,
            retention="unspecified" if config.window_size > 0 else "every_block",
            eviction="lru",
            sheds_windows=False,
            spare_pages=-(-spare_tokens // config.block_size),
            hits_inside_media=False,
            recomputed_blocks=int(self._maker.spec_decoding),
            counters=["new_hit_tokens"],
        )
        return protocol.Layout(config.block_size, self._pools.pools, self._pools.groups, traits)

    def admit(self, request: protocol.Request) -> protocol.Admission:
        lora_id = request.scope.lora_id
        images = [MultiModalData(m.digest, m.start, m.stop) for m in request.media]
        seq = self._scheduler.add_session(next(self._session_ids)).add_sequence(
            request.tokens,
            adapter_name=None if lora_id is None else str(lora_id),
            multimodals={"image": images} if images else None,
        )
        seq.state.stop()
        self._requests[request.id] = _Request(request, seq)
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self._requests[name].output.append(token)

    def propose(self, request: str, drafts: list[int]) -> None:
        self._requests[request].drafts = drafts

    def accept(self, name: str, count: int) -> None:
        request = self._requests[name]
        request.output += request.drafts[:count]
        request.position = min(request.position, request.seq.num_valid_ids + len(request.output))
        request.drafts = []

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        spans = {name: self._schedule(name, budget) for name, budget in wanted.items()}
        granted = {name: span for name, span in spans.items() if span}
        preempted = [
            name
            for name, request in self._requests.items()
            if request.position and not request.has_kept_its_place(granted.get(name))
        ]
        for name in preempted:
            self._requests[name].position = 0
            self._abandon_steps(name)
        for name, span in granted.items():
            self._requests[name].position = span.stop
        return protocol.Reservation(granted, preempted, self._dispatch(granted))

    def _schedule(self, name: str, budget: int) -> range:
        request = self._requests[name]
        if request.seq.status == MessageStatus.STOPPED:
            return self._first_chunk(request.seq, budget)
        if request.seq.kv_token_limit:
            return self._next_chunk(request.seq, budget)
        if not request.output:  # Only drafts are left, which it dropped when it was preempted.
            return range(0)
        return self._decode(request, is_prefetched=any(name in s.tables for s in self._steps))

    def _decode(self, request: _Request, *, is_prefetched: bool) -> range:
        """A prefetched step is planned before the sequence has the output of the last."""
        seq, required = request.seq, self._strategy.get_num_required_tokens()
        if not is_prefetched:
            request.pass_output()
        [has_room] = self._scheduler.schedule_running([seq], required, self._ahead)
        if is_prefetched:
            request.pass_output()
        request.is_decoding = has_room
        if not has_room:
            seq.state.stop()
        return range(seq.num_history_ids, seq.num_all_ids) if has_room else range(0)

    def _first_chunk(self, seq: Any, budget: int) -> range:
        seq.activate()
        self._scheduler.cache_config.max_prefill_token_num = budget
        if not self._scheduler.schedule(is_prefill=True, prealloc_size=self._ahead).running:
            seq.state.stop()
            return range(0)
        self._scheduler.activate_seqs([seq])
        return range(seq.num_history_ids, seq.kv_token_limit or seq.num_all_ids)

    def _next_chunk(self, seq: Any, budget: int) -> range:
        chunker = LongContextChunker(budget)
        chunker.set_seq(seq)
        size, is_last = chunker.next_chunk_size()[0], chunker.is_last_chunk()
        has_room = self._scheduler.reserve_long_context_chunk(seq, size, self._ahead, is_last)
        return range(seq.num_history_ids, seq.num_history_ids + size) if has_room else range(0)

    def _dispatch(self, granted: Mapping[str, range]) -> list[protocol.Copy]:
        """Reserves the checkpoints that prefills will save. Returns the copies before the step."""
        ends = {n: span.stop for n, span in granted.items() if not self._requests[n].is_decoding}
        seqs = [self._requests[name].seq for name in ends]
        copies, self._saves = self._saves, []
        if plans := self._maker._prepare_prefill_cache_inputs(seqs, tuple(ends.values())):
            copies += self._pools.copies(plans.kv_restore_plan, plans.state_restore_plan)
            self._saves = self._pools.copies(plans.kv_save_plan, plans.state_save_plan)
        for seq in seqs:
            if seq.kv_token_limit:
                seq.set_step(seq.kv_token_limit)
        tables = {name: self._pools.table(self._requests[name].seq) for name in granted}
        self._steps.append(_Step(seqs, tables))
        if len(self._steps) == 1:
            self._begin_step()
        return copies

    def _begin_step(self) -> None:
        """A step's checkpoints are published once the step before has been reported."""
        checkpoints = self._scheduler.state_checkpoints
        checkpoints.finish_forward_dispatch(
            self._steps[0].prefills, has_save_plan=bool(self._saves)
        )

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        sent = self._steps[0].tables.get(request) if self._steps else None
        table = sent or self._pools.table(self._requests[request].seq)
        return self._pools.slots(table, group, start, stop)

    def computed(self, granted: Mapping[str, range]) -> None:
        self._scheduler.state_checkpoints.unpin_saves(self._steps.popleft().prefills)
        if self._steps:
            self._begin_step()

    def release(self, request: str, reason: protocol.Reason) -> None:
        self._scheduler.end_session(self._requests.pop(request).seq.session_id)
        self._abandon_steps(request)

    def _abandon_steps(self, request: str) -> None:
        for step in self._steps:
            step.tables.pop(request, None)

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        """LMDeploy's weights change while the engine sleeps, and sleeping cancels every request."""
        if any(request.seq.num_blocks for request in self._requests.values()):
            return False
        engine = new_engine(self._scheduler)
        asyncio.run(engine.sleep())
        engine.wakeup()
        for request in list(self._requests.values()):
            self.admit(replace(request.admitted, tokens=request.seq.valid_ids.tolist()))
        return True

    def usage(self) -> list[protocol.Usage]:
        return self._pools.usage()

    def cached_pages(self) -> list[protocol.CachedPage]:
        return [page.before(self._saves) for page in self._pools.cached_pages()]

    def take_stats(self) -> protocol.Stats:
        counts = self._scheduler.block_trie.stats
        stats = protocol.Stats(new_hit_tokens=counts.num_hit_tokens)
        counts.reset()
        return stats

    def request_stats(self, request: str) -> protocol.Stats:
        """LMDeploy keeps no counts of blocks for a request."""
        return protocol.Stats()

    def close(self) -> None:
        self._scheduler.shutdown()
