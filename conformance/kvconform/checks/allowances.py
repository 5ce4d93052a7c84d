"""Every way in which the oracle excuses a backend, with the reason. None excuses wrong KV."""

from enum import Enum
from functools import cached_property

from kvconform.protocol import TRTLLM_QUIRKS, Traits
from kvconform.results import Notes


class Allowance(Enum):
    """Reports and `Traits.quirks` use a member's name in lower case."""

    # Hits that are not required.
    UNSEEN_EVICTION = "Memory has been short, and no list of cached pages shows what was evicted."
    NEEDLESS_EVICTION = "Without `eviction=lru`, evicting more than is needed is only an advisory."
    NO_ROOM_FOR_COPY = "A full pool has no page for the copy of a partial block or a state."
    TAKEOVER = "A block that is taken over in place leaves the cache."
    FORKED_BLOCK = "Of siblings that begin alike and then differ, only one need be tried."
    INEXACT_RECORD = "The suite cannot tell which pages a conversation still retains."

    # Reports that are not checked.
    UNCOUNTED_STEP = "A step that was abandoned, skipped ahead or met a failed load may not count."
    PAGES_FOR_MAX_TOKENS = "The pages for `max_tokens` may count when they are taken, or when used."
    PARTIAL_BLOCK_EVENTS = "Events need not tell of partial blocks."

    # Traits.
    HIT_GRANULARITY = "Inside a block, hits are required only in steps of `hit_granularity`."
    WHOLE_MEDIA = "Without `hits_inside_media`, no hit need end inside a media item."
    RECOMPUTED_BLOCKS = "The last `recomputed_blocks` blocks of a match need not be hit."
    RETENTION = "The trait `retention` promises no window or state at that position."
    STOPS_AT_FORKS = "Without `publishes_past_forks`, a prompt with a shortened hit is not cached."
    DROPS_PREEMPTED = "Without `keeps_preempted`, a preempted request's pages may be freed."
    KEEPS_WINDOWS = "Without `sheds_windows`, a request may hold pages that have left its window."
    SPARE_PAGES = "A request may hold `spare_pages` more than its tokens need."

    # Quirks of TensorRT-LLM. Each excuses only a manager whose `quirks` have it.
    CROWDED_BLOCK = "No partial match is sought among 32 or more sibling blocks."
    ONE_SNAPSHOT_A_BLOCK = "Only the latest snapshot in each block is kept."
    HELD_BACK_WINDOWS = "A recurrent model frees no window page while a snapshot may lie ahead."
    DRAFT_WINDOWS = "Windows are widened by the number of drafts."
    LAST_PROMPT_TOKEN = "A last prompt token that is computed alone counts as generation."
    TURN_AT_EACH_ATTEMPT = "Overlapping turns are looked for again at each attempt to schedule one."
    CUT_INSIDE_A_BLOCK = (
        "A hit may shrink to the end of a partial block that has a window or state."
    )
    COPY_COUNTS_AT_ONCE = "A copy counts in `copied_blocks` even if its step never runs."
    LATE_COPY_IS_A_MISS = "A copy counts as a miss if its source has left the cache meanwhile."

    def __str__(self) -> str:
        return self.name.lower()

    @cached_property
    def is_quirk(self) -> bool:
        return str(self) in TRTLLM_QUIRKS


class Allowances:
    """The allowances that one manager has. Each use is counted for the report."""

    def __init__(self, traits: Traits, notes: Notes) -> None:
        self._quirks, self._notes = traits.quirks, notes

    def has(self, allowance: Allowance) -> bool:
        return not allowance.is_quirk or str(allowance) in self._quirks

    def use(self, allowance: Allowance) -> bool:
        """Count a use of this allowance, and return True. Return False if the manager lacks it."""
        if not self.has(allowance):
            return False
        self._notes.allowances[str(allowance)] += 1
        return True
