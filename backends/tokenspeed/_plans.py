"""TokenSpeed's event loop without a model, for the scripts in this folder."""

# mypy: disable-error-code="import-not-found, import-untyped"

import os
from importlib.metadata import version
from typing import Any

import tokenspeed_scheduler as ts

PAGE = 64
SAMPLE = 7
"""The token that every step generates."""
_DONE = {
    ts.Cache.WriteBackOp: ts.Cache.WriteBackDoneEvent,
    ts.Cache.LoadBackOp: ts.Cache.LoadBackDoneEvent,
    ts.Cache.SnapshotOp: ts.Cache.SnapshotDoneEvent,
    ts.Cache.RestoreOp: ts.Cache.RestoreDoneEvent,
}


def new_scheduler(pages: int, *groups: dict[str, Any], **settings: object) -> Any:
    """A full-attention group comes first. `groups` are the fields in which others differ."""
    os.environ.setdefault("SPDLOG_LEVEL", "error")
    full = {"block_granularity": PAGE, "total_pages": 1 + pages, "attn_kind": ts.AttnKind.Full}
    usual = {
        "prefix_granularity": PAGE,
        "num_device_pages": 1 + pages,
        "num_snapshot_pages": 1 + pages,
        "max_retracted_requests": 8,
        "max_batch_size": 8,
        "max_scheduled_tokens": 8192,
        "cache_groups": [
            ts.CacheGroupConfig(str(index), **(full | group))
            for index, group in enumerate([{}, *groups])
        ],
    }
    return ts.Scheduler(_new(ts.SchedulerConfig, **(usual | settings)))


def serve(scheduler: Any, prompts: dict[str, list[int]], new_tokens: int = 1) -> dict[str, int]:
    """Runs these requests to their end, and returns their hits."""
    for name, prompt in prompts.items():
        spec = _new(ts.RequestSpec, request_id=name, tokens=prompt, max_new_tokens=new_tokens)
        scheduler.submit_requests([spec])
    hits: dict[str, int] = {}
    left = dict.fromkeys(prompts, new_tokens)
    while any(scheduler.request_token_size(name) >= 0 for name in prompts):
        plan, results = scheduler.next_execution_plan(), ts.ExecutionEvent()
        for transfers in plan.cache:
            for op_id in transfers.op_ids:
                results.add_event(_new(_DONE[type(transfers)], op_id=op_id))
        (batch,) = plan.forward
        for row, name in enumerate(batch.request_ids):
            tokens = [SAMPLE]
            if row < batch.num_extends():
                start = batch.extend_prefix_lens[row]
                hits.setdefault(name, start)
                if start + batch.input_lengths[row] != len(prompts[name]):
                    tokens = []  # Only a prompt's last chunk samples.
            results.add_event(_new(ts.ForwardEvent.ExtendResult, request_id=name, tokens=tokens))
            left[name] -= len(tokens)
            if not left[name]:
                results.add_event(_new(ts.ForwardEvent.Finish, request_id=name))
        scheduler.advance(results)
    return hits


def verdict(shows: bool) -> int:
    found = version("tokenspeed-scheduler")
    print(f"tokenspeed-scheduler {found}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1


def _new(kind: Any, **fields: object) -> Any:
    value = kind()
    for name, field in fields.items():
        setattr(value, name, field)
    return value
