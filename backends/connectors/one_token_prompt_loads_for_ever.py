"""Shows that with `OffloadingConnector` and blocks of 1, a stored one-token prompt never runs."""

import sys

from _engine import Engine, verdict
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput


def serve(engine: Engine, name: str, prompt: list[int]) -> bool:
    """Whether the request ends within 100 steps, in each of which every transfer succeeds."""
    request = engine.add(name, prompt)
    for _ in range(100):
        step = engine.scheduler.schedule()
        plan = step.kv_connector_metadata
        done = OffloadingWorkerMetadata()
        for job in (*plan.store_jobs, *plan.load_jobs):
            done.mark_completed(job)
        loaded = {job.req_id for job in plan.load_jobs.values()}
        engine.report(
            step, KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)
        )
    return bool(request.is_finished())


def ends_twice(prompt: list[int]) -> bool:
    engine = Engine("OffloadingConnector", {"cpu_bytes_to_use": 2**20}, block=1, worker=False)
    serve(engine, "alice", prompt)
    engine.scheduler.kv_cache_manager.reset_prefix_cache()
    ends = serve(engine, "bob", prompt)
    print(f"A stored prompt of {len(prompt)} tokens {'ends' if ends else 'is still loading'}.")
    return ends


if __name__ == "__main__":
    sys.exit(verdict(ends_twice([5, 6]) and not ends_twice([5])))
