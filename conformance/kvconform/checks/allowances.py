"""Every way in which the oracle excuses a backend, with the reason. None concerns contents."""

from collections import Counter
from enum import Enum


class Allowance(Enum):
    # Hits that are not required.
    SHORTAGE = "Once the pool has been short, an allocation may evict all that no request holds."
    FULL_LOWER_TIER = "A suspension may push cached pages out of a small lower tier."
    WAITED = "A request that waited for room may keep the hit of its first attempt."
    RIVALS = "Others in the same reservation may have evicted pages just before the lookup."
    EXTERNAL_TOKENS = "A queued request's local hit may be older than the connector's answer."
    UNSEEN_LOOKUP = "With a store, or after a failed load, nothing tells the local hit."
    CROWDED_BLOCK = "TensorRT-LLM seeks no partial match among 32 or more sibling blocks."
    FORKED_BLOCK = "Of the blocks that begin alike, a manager need try only one."
    TAKEOVER = "A block that is taken over in place leaves the cache."
    ONE_SNAPSHOT_A_BLOCK = "TensorRT-LLM keeps only the latest snapshot in each block."
    INEXACT_RECORD = "A shortage, takeover or branch snapshot changes what a turn's record lists."

    # Pages that requests may hold beyond what they read.
    HELD_BACK_WINDOWS = "TensorRT-LLM frees no window page while a snapshot may lie ahead."
    DRAFT_WINDOWS = "TensorRT-LLM widens its windows by the number of drafts."

    # Reports that are not checked.
    STATS_WITH_TRANSFERS = "The spec does not say how loaded blocks and drafts are counted."
    ABANDONED_STEP = "A step whose request ended while it was pending may or may not count."
    LAST_PROMPT_TOKEN = "TensorRT-LLM counts a last prompt token that comes alone as generation."
    PARTIAL_BLOCK_EVENTS = "Events need not tell of partial blocks."

    # What the manager has declared.
    HIT_GRANULARITY = "The trait `hit_granularity`."
    RETENTION = "The trait `retention`."
    DROPS_PREEMPTED = "The trait `keeps_preempted` is off."
    KEEPS_WINDOWS = "The trait `sheds_windows` is off."
    SPARE_PAGES = "The trait `spare_pages`."


class Allowances(Counter[Allowance]):
    def grant(self, allowance: Allowance, applies: object = True) -> bool:
        if applies:
            self[allowance] += 1
        return bool(applies)
