"""What the scripts share: LMDeploy's own engine loop and scheduler, around a model that counts.

Only the executor and the sampler are replaced. A slot of the cache holds the position that was
written there, and a recurrent state is the number of tokens that it has seen.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import asyncio
import itertools
from collections import deque
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import lmdeploy
import torch
from lmdeploy.pytorch.engine.config_builder import ConfigBuilder
from lmdeploy.pytorch.engine.engine_loop import build_engine_loop
from lmdeploy.pytorch.engine.model_agent import BatchedOutputs
from lmdeploy.pytorch.messages import SamplingParam, SequenceMeta
from lmdeploy.pytorch.paging import Scheduler
from lmdeploy.pytorch.strategies.ar.engine import AREngineStrategy
from lmdeploy.pytorch.strategies.ar.sequence import ARSequenceStrategy

BLOCK = lmdeploy.PytorchEngineConfig().block_size
REPLY = 7
"""The token that the model always samples."""


class Model:
    device_type = "cpu"

    def __init__(self) -> None:
        self.errors: list[str] = []
        self._cache: dict[tuple[int, int], int] = {}
        self._states: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        """Where each sequence's last step ended. A worker counts decode positions itself."""
        self._outputs: deque[Any] = deque()

    async def forward_async(self, step: dict[str, Any]) -> None:
        seqs, inputs, plans = step["sampling_inputs"], step["inputs"], step["cache_inputs"]
        tables = (inputs or step["delta"]).block_offsets.tolist()
        if plans:
            self._copy(plans.kv_restore_plan, plans.state_restore_plan)
        for seq, table in zip(seqs, tables, strict=True):
            start = seq.num_history_ids if inputs else self._ends[seq.seq_id]
            self._ends[seq.seq_id] = seq.num_all_ids if inputs else start + 1
            self._compute(seq, table, range(start, self._ends[seq.seq_id]))
        if plans:
            self._copy(plans.kv_save_plan, plans.state_save_plan)
        sampled = [self._ends[seq.seq_id] + 1 - seq.input_end_pos for seq in seqs]
        limits = [seq.sampling_param.max_new_tokens for seq in seqs]
        stopped = torch.tensor(sampled) >= torch.tensor(limits)
        self._outputs.append(BatchedOutputs(torch.full([len(seqs)], REPLY), stopped))

    async def get_output_async(self) -> Any:
        await asyncio.sleep(0)
        return self._outputs.popleft()

    def _compute(self, seq: Any, table: list[int], span: range) -> None:
        slots = [(table[p // BLOCK], p % BLOCK) for p in range(span.stop)]
        self._cache.update((slots[position], position) for position in span)
        for position, slot in enumerate(slots):
            if (found := self._cache.get(slot)) != position:
                self.errors.append(f"request {seq.seq_id} reads position {found} for {position}")
        if seq.logical_state >= 0:
            seen = self._states[seq.logical_state] if span.start else 0
            if seen != span.start:
                self.errors.append(f"the state before position {span.start} has {seen} tokens")
            self._states[seq.logical_state] = seen + len(span)

    def _copy(self, blocks: Any, states: Any) -> None:
        for source, target in [] if blocks is None else blocks.T.tolist():
            for offset in range(BLOCK):
                self._cache[target, offset] = self._cache.get((source, offset), -1)
        for source, target in zip(*states or (), strict=True):
            self._states[target] = self._states[source]


class Server:
    """Has what LMDeploy's builders read of its `Engine`. Other settings are the defaults."""

    def __init__(self, blocks: int, *, recurrent: bool = False, reuse: bool = True) -> None:
        self.engine_config = config = lmdeploy.PytorchEngineConfig(
            max_batch_size=8, num_gpu_blocks=1 + blocks, enable_prefix_caching=reuse
        )
        self.cache_config = cache = ConfigBuilder.build_cache_config(config)
        if recurrent:
            cache.states_shapes, cache.num_state_caches = [((1,), torch.float16)], 10
        limits = ConfigBuilder.build_scheduler_config(config)
        self.seq_strategy = ARSequenceStrategy()
        self.engine_strategy = AREngineStrategy(limits, cache)
        self.scheduler = Scheduler(limits, cache, SequenceMeta(BLOCK, self.seq_strategy))
        self.executor = Model()
        self.sampling_strategy = SimpleNamespace(make_sampling_inputs=list)
        self.model_agent_strategy = self.req_manager = self.engine_conn = Mock()
        self.adapter_manager = SimpleNamespace(num_adapters=lambda: 1)
        self.dist_config = ConfigBuilder.build_dist_config(config)
        self.misc_config = ConfigBuilder.build_misc_config(config)
        self.model_config, self.specdecode_config = SimpleNamespace(use_mrope=False), None
        self._session_ids = itertools.count()

    def serve(self, *requests: tuple[list[int], int]) -> list[int]:
        """Runs these prompts together, each for so many new tokens. Returns their hits."""
        for prompt, count in requests:
            session = self.scheduler.add_session(next(self._session_ids))
            seq = session.add_sequence(prompt, SamplingParam(max_new_tokens=count))
            seq.resp = SimpleNamespace(data=None, _input_logprobs=None)
        return asyncio.run(asyncio.wait_for(self._run(), timeout=60))

    async def _run(self) -> list[int]:
        hits: dict[int, int] = {}
        loop = build_engine_loop(self)
        task = asyncio.create_task(loop.main_loop())
        while self.scheduler.sessions:
            for output in (await loop.resp_queue.get()).values():
                hits.setdefault(output.session_id, output.req_metrics.cached_tokens)
                if output.finish:
                    self.scheduler.end_session(output.session_id)
        task.cancel()
        return [hits[session] for session in sorted(hits)]


def verdict(shows: bool) -> int:
    """The exit status: 0 while the bug shows."""
    print(f"LMDeploy {lmdeploy.__version__}: the bug {'shows' if shows else 'is gone'}.")
    return int(not shows)
