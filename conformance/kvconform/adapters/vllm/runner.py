"""The block tables of a model runner, which knows only what each `SchedulerOutput` has told it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvconform.adapters.stand_ins import Inert
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.config import MAX_REQUESTS


def first_positions(step: Any) -> dict[str, int]:
    """Return the first position that the step computes for each request, as the runner is told."""
    cached = step.scheduled_cached_reqs
    new = {data.req_id: data.num_computed_tokens for data in step.scheduled_new_reqs}
    return new | dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))


class CopiedTables:
    """The adapter's copy of the tables, for a release whose runner needs Triton to keep them."""

    def __init__(self) -> None:
        self._tables: dict[str, list[list[int]]] = {}

    def take(self, step: Any) -> None:
        for its_id in step.finished_req_ids:
            self._tables.pop(its_id, None)
        for its_id, block_ids, replaces in release.tables_in(step):
            if replaces:
                self._tables[its_id] = [[] for _ in block_ids]
            for table, new in zip(self._tables[its_id], block_ids, strict=True):
                table += new

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        return np.array(self._tables[its_id][group], np.int64)


class RunnerTables:
    """`GPUModelRunner` makes its own calls on the `CPUBlockTables` of vLLM's runner for the CPU."""

    def __init__(self, block_sizes: Sequence[int], max_model_len: int) -> None:
        from vllm.v1.worker.cpu.block_table import CPUBlockTables
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        cpu, groups = torch.device("cpu"), len(block_sizes)
        self._tables = tables = CPUBlockTables(block_sizes, MAX_REQUESTS, 1, [1] * groups, cpu)
        # Torch would fill these, which in the largest cases takes gigabytes.
        shapes = [(MAX_REQUESTS, -(-max_model_len // size) + 1) for size in block_sizes]
        tables.block_tables_np = [np.zeros(shape, np.int32) for shape in shapes]
        tables.block_tables = [torch.from_numpy(table) for table in tables.block_tables_np]
        self._rows = _Rows()
        self._runner = _PartOfRunner(GPUModelRunner, tables, self._rows)

    def take(self, step: Any) -> None:
        step = replace(step, kv_cache_block_copies=None)  # Whoever has the tensors makes these.
        self._runner.finish_requests(step)
        self._runner.add_requests(step)
        self._runner.update_requests(step)

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        row = self._rows.req_id_to_index[its_id]
        length = self._tables.num_blocks_np[group, row]
        return np.asarray(self._tables.block_tables_np[group][row, :length], np.int64)


class _PartOfRunner(Inert):
    """A model runner that has block tables, the methods that fill them, and nothing else."""

    pooling_runner = None

    def __init__(self, runner_class: Any, tables: Any, rows: "_Rows") -> None:
        self.block_tables = tables
        self.req_states = rows
        for name in "finish_requests", "_remove_request", "add_requests", "update_requests":
            setattr(self, name, getattr(runner_class, name).__get__(self))


class _Rows(Inert):
    """In place of `RequestState`, which would also keep every token on the device."""

    def __init__(self) -> None:
        self.req_id_to_index: dict[str, int] = {}
        self.num_computed_tokens_np = np.zeros(MAX_REQUESTS, np.int32)
        self.num_computed_prefill_tokens = np.zeros(MAX_REQUESTS, np.int32)
        self.prefill_len = SimpleNamespace(np=0)
        self._vacated: list[int] = []
        self._unused = count()

    def add_request(self, req_id: str, **tokens: object) -> None:
        self.req_id_to_index[req_id] = self._vacated.pop() if self._vacated else next(self._unused)

    def remove_request(self, req_id: str) -> int | None:
        row = self.req_id_to_index.pop(req_id, None)
        if row is not None:
            self._vacated.append(row)
        return row
