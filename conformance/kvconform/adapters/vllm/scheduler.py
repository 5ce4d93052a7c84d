"""Drives vLLM's scheduler. It picks its own batches, within the token budget that is wanted."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.utils.hashing import sha256
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvconform import protocol
from kvconform.adapters import name_of, unique_id
from kvconform.adapters.vllm import connector, release, reports, runner
from kvconform.adapters.vllm.config import engine_config, transfer_config
from kvconform.adapters.vllm.driver import Driver

_UNTOLD_TOKEN = 2**31 - 7
"""Stands for a request's last token, which the suite never tells. No prompt may contain this id."""


@dataclass
class _Output:
    """A request's tokens as the suite has told them, until vLLM is given them.

    vLLM expects a token with the step that samples it, and the suite tells it only later.
    """

    tokens: list[int]
    """The prompt, and all that has been appended or accepted."""
    drafts: list[int] = field(default_factory=list)
    """The drafts that were proposed last."""
    computed_drafts: list[int] = field(default_factory=list)
    """The drafts of the last step, until vLLM has been told how many were accepted."""
    has_token: bool = True
    """Whether the token after the computed drafts is known. `append` brings it."""


class SchedulerDriver(Driver):
    makes_room = True

    def __init__(self, setup: protocol.Setup, *, is_async: bool) -> None:
        super().__init__(setup)
        self._is_async = is_async
        self.config = config = engine_config(setup, is_async=is_async)
        config.cache_config.num_gpu_blocks = self.cache_config.num_blocks
        config.cache_config.prefix_cache_retention_interval = self.retention
        self._least_budget = release.least_budget(config)
        self.attach_connector(setup)
        sizes = {"block_size": math.lcm(*self.block_sizes)}
        if release.HASHES_AHEAD:
            sizes = self._hash_as_the_engine_does()
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            self.cache_config,
            StructuredOutputManager(config),
            **sizes,
            **release.COUNT_HITS,
        )
        self.slots_ahead += self.scheduler.num_lookahead_tokens
        self.manager = self.scheduler.kv_cache_manager
        # The encoder budget that a multimodal model would bring.
        self.scheduler.max_num_encoder_input_tokens = self.max_model_len
        self.scheduler.encoder_cache_manager = EncoderCacheManager(self.max_model_len)
        self.scheduler.kv_event_publisher = self._events = reports.Events()
        self._counts = reports.Counts()
        if setup.connector:
            self.scheduler.connector.attach(setup.connector, setup.replicas)
        self.steps: deque[Any] = deque()
        """The steps that are scheduled and have not run. The runner has been given the first."""
        self._tables = (
            runner.RunnerTables(self.block_sizes, self.max_model_len + setup.max_drafts)
            if release.HAS_CPU_TABLES
            else runner.CopiedTables()
        )
        self._outputs: dict[str, _Output] = {}

    def _hash_as_the_engine_does(self) -> dict[str, int]:
        """Set the hasher up as vLLM's engine does, and return the block sizes for the scheduler."""
        from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

        sizes = zip(self._kinds, self.block_sizes, strict=True)
        self.config.cache_config.block_size = min(size for kind, size in sizes if kind.is_cached)
        size, hashed = resolve_kv_cache_block_sizes(self.cache_config, self.config)
        ahead = self.config.num_hash_lookahead_tokens
        self.hasher = self.hasher and get_request_block_hasher(hashed, sha256, ahead)
        return {"block_size": size, "hash_block_size": hashed}

    def attach_connector(self, setup: protocol.Setup) -> None:
        if setup.connector:
            relay = connector.Relay.__name__, connector.__name__
            self.config.kv_transfer_config = transfer_config(*relay, {})

    def connector_output(self, step: Any) -> Any:
        return self.scheduler.connector and self.scheduler.connector.worker_output()

    def admit(self, request: protocol.Request) -> protocol.Admission:
        # As in vLLM's own front end, an id gets a suffix and so never comes twice.
        self.requests[request.id] = self.translate(request, unique_id(request.id))
        self._outputs[request.id] = _Output(list(request.tokens))
        self._events.learn(request)
        self.scheduler.add_request(self.requests[request.id])
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self._outputs[name].tokens.append(token)
            self._outputs[name].has_token = True
            if not self._is_async:
                self._deliver(name)

    def propose(self, request: str, drafts: list[int]) -> None:
        self._outputs[request].drafts = drafts
        proposed = DraftTokenIds([self.requests[request].request_id], [list(drafts)])
        self.scheduler.update_draft_token_ids(proposed)

    def accept(self, request: str, count: int) -> None:
        output = self._outputs[request]
        output.tokens += output.drafts[:count]
        output.has_token = not output.computed_drafts
        self.requests[request].spec_token_ids = []

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        """An asynchronous scheduler plans this step before it hears the tokens of the last."""
        limit = self.scheduler.scheduler_config.max_num_batched_tokens
        budget = max(sum(wanted.values()), self._least_budget) if any(wanted.values()) else 0
        self.scheduler.max_num_scheduled_tokens = min(budget, limit)
        idle = [request for name, request in self.requests.items() if self._is_idle(name)]
        # New weights or a failed load have restarted these requests, as the suite already knows.
        restarted = release.preempted_since_step(self.scheduler)
        with release.holding_back(self.scheduler, idle):
            self.steps.append(step := self.scheduler.schedule())
        if len(self.steps) == 1:
            self._tables.take(step)
        starts = runner.first_positions(step)
        granted = {
            name_of(its_id): range(starts[its_id], starts[its_id] + count)
            for its_id, count in step.num_scheduled_tokens.items()
        }
        for name in self.requests:
            self._deliver(name)
        preempted = sorted(map(name_of, set(step.preempted_req_ids or ()) - restarted))
        return protocol.Reservation(granted, preempted, self.listed_copies(step))

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        return self._tables.table(its_id, group)

    def listed_copies(self, step: Any) -> list[protocol.Copy]:
        return self.copies(release.copies_in(step))

    def computed(self, granted: Mapping[str, range]) -> None:
        step = self.steps.popleft()
        if self.steps:
            self._tables.take(self.steps[0])
        self._report(step, [], self.connector_output(step))
        for name, request in self.requests.items():
            if drafts := step.scheduled_spec_decode_tokens.get(request.request_id):
                self._outputs[name].computed_drafts = drafts
                self._outputs[name].has_token = False
            if name in granted:
                self._deliver(name)

    def release(self, request: str, reason: protocol.Reason) -> None:
        """A request that finishes with the token of its last step is stopped by `max_tokens`.

        Any other is ended from outside, as vLLM's front end does at a stop string or an abort.
        """
        self._deliver(request)
        ending = self.requests[request]
        has_sampled = self._awaits_output(ending)
        stops_itself = has_sampled and reason == "finished"
        if stops_itself:
            ending.max_tokens = len(self._outputs[request].tokens) + 1 - ending.num_prompt_tokens
        if has_sampled:
            self.append({request: _UNTOLD_TOKEN})
            self._deliver(request)
        if not stops_itself:
            stopped = reason == "finished"
            status = RequestStatus.FINISHED_STOPPED if stopped else RequestStatus.FINISHED_ABORTED
            self.scheduler.finish_requests(ending.request_id, status)
        del self.requests[request], self._outputs[request]

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        """As `pause_generation` does with `clear_cache`, and with the requests kept."""
        for name in self.requests:
            self._deliver(name)
        return bool(self.scheduler.reset_prefix_cache(reset_running_requests=True))

    def take_stats(self) -> protocol.Stats:
        return self._counts.take()

    def request_stats(self, request: str) -> protocol.Stats:
        """vLLM keeps no counts of blocks for a request."""
        return protocol.Stats()

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        return self._events.take(self.manager.take_events())

    def close(self) -> None:
        self.scheduler.shutdown()

    def _deliver(self, name: str) -> None:
        """Give vLLM the tokens that it lacks, as the late output of the step that sampled them."""
        request, output = self.requests[name], self._outputs[name]
        tokens = output.tokens[request.num_tokens :]
        is_running = request.status == RequestStatus.RUNNING
        if self._awaits_output(request) and tokens and output.has_token:
            step, its_id = SchedulerOutput.make_empty(), request.request_id
            step.num_scheduled_tokens[its_id] = 1
            step.scheduled_spec_decode_tokens[its_id] = output.computed_drafts
            release.add_in_flight(request, 1)
            self._report(step, [tokens if output.computed_drafts else tokens[:1]])
            output.computed_drafts = []
        elif not (is_running and (request.num_output_placeholders or output.computed_drafts)):
            request.append_output_token_ids(tokens)
            output.computed_drafts, output.has_token = [], True

    def _is_idle(self, name: str) -> bool:
        """Whether the suite has yet to tell what its next step would compute."""
        request, output = self.requests[name], self._outputs[name]
        lacks_token = request.num_tokens + request.num_output_placeholders > len(output.tokens)
        waits = lacks_token and request.num_computed_tokens >= request.num_tokens
        return bool(waits or output.computed_drafts)

    def _awaits_output(self, request: Any) -> bool:
        in_flight = sum(step.num_scheduled_tokens.get(request.request_id, 0) for step in self.steps)
        has_run = request.num_computed_tokens - in_flight >= request.num_tokens
        return bool(has_run and request.status == RequestStatus.RUNNING)

    def _report(self, step: Any, sampled: list[list[int]], from_connector: Any = None) -> None:
        output = release.runner_output(list(step.num_scheduled_tokens), sampled, from_connector)
        self._counts.add(self.scheduler.update_from_output(step, output))
