"""Shows that vLLM's V2 model runner zeroes blocks which `OffloadingConnector` has yet to save."""

import sys
from contextlib import suppress
from unittest.mock import MagicMock

from _engine import BLOCK, Engine, verdict
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def blocks_both_zeroed_and_flushed() -> set[int]:
    extra = {"cpu_bytes_to_use": 2**20}
    engine = Engine("OffloadingConnector", extra, blocks=6, mamba=True, worker=False)
    alice = engine.add("alice", list(range(4 * BLOCK)))
    while not alice.is_finished():
        engine.report(last := engine.scheduler.schedule())
    # A worker submits a step's saves only when the next step begins.
    saves = last.kv_connector_metadata.store_jobs
    engine.add("bob", list(range(100, 100 + 4 * BLOCK)))
    second = engine.scheduler.schedule()
    flushed = second.kv_connector_metadata.jobs_to_flush & saves.keys()
    unsaved = {int(block) for job in flushed for block in saves[job].src_spec.block_ids}
    return unsaved & set(second.new_block_ids_to_zero or ())


def zeroes_first() -> bool:
    """`update_requests` zeroes blocks, and it is in `kv_connector` that the saves are flushed."""
    runner = MagicMock()
    with suppress(Exception):
        GPUModelRunner.execute_model(runner, SchedulerOutput.make_empty())
    calls = [name.partition(".")[0] for name, _, _ in runner.mock_calls]
    return calls.index("update_requests") < calls.index("kv_connector")


if __name__ == "__main__":
    both, is_too_late = blocks_both_zeroed_and_flushed(), zeroes_first()
    print(
        f"Bob's step zeroes the blocks {sorted(both)}, and must first let alice's save read them."
    )
    print(f"The runner calls the connector {'after' if is_too_late else 'before'} it zeroes.")
    sys.exit(verdict(bool(both) and is_too_late))
