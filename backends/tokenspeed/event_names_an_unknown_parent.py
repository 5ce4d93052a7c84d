"""Shows, with TokenSpeed's calls alone, that a router cannot place a hybrid model's KV events.

A block is announced only while every group has it. A window or a state is cached only near the
end of a step, so the earlier blocks never are. Yet a `BlockStored` names its parent among them, and
carries only its own tokens.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import sys
from typing import Any

from _plans import PAGE, new_scheduler, serve, verdict
from tokenspeed_scheduler import AttnKind

PROMPT = list(range(1000))
MODELS: dict[str, list[dict[str, Any]]] = {
    "full attention": [],
    "with a window": [{"attn_kind": AttnKind.SlidingWindow, "sliding_window_tokens": 2 * PAGE}],
    "with a state": [{"attn_kind": AttnKind.State, "block_granularity": 0}],
}


def placed_and_hit(groups: list[dict[str, Any]]) -> tuple[int, int]:
    """How many tokens of the prompt a router can follow from its start, and how many are reused."""
    scheduler = new_scheduler(200, *groups, enable_kv_cache_events=True)
    serve(scheduler, {"alice": PROMPT})
    lengths = {None: 0}
    for event in scheduler.drain_kv_events():
        if event.parent_block_hash in lengths:
            (block,) = event.block_hashes
            lengths[block] = lengths[event.parent_block_hash] + len(event.token_ids)
    return max(lengths.values()), serve(scheduler, {"bob": [*PROMPT, 0]})["bob"]


def main() -> int:
    found = {model: placed_and_hit(groups) for model, groups in MODELS.items()}
    for model, (placed, hit) in found.items():
        print(f"{model}: a router can place {placed} tokens, and bob skips {hit}")
    return verdict([placed < hit for placed, hit in found.values()] == [False, True, True])


if __name__ == "__main__":
    sys.exit(main())
