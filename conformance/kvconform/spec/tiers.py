"""Memory below the device, and the steps of overlapped and speculative schedulers."""

from kvconform.spec.clause import Chapter, Clause

TIERS = Chapter(
    "Tiers",
    "`host_cache_size` and `disk_cache_size` add tiers below the device. KV-1 covers every move "
    "between them, and the order of the moves within a step.",
    (
        Clause(
            "TIER-1",
            "MUST",
            "tiers",
            "Pages that the device evicts stay reusable, and count in a probe, while all "
            "allocations so far would fit the largest tier. A page may be dropped instead if its "
            "priority is below `cold_tier_offload_min_priority`, or below 30 if that is not set. "
            "Under `swa_endpoint_rewind_tokens`, window pages may have the priority 0.",
            "A tier that is filled and never hit costs only bandwidth.",
        ),
        Clause(
            "TIER-2",
            "MUST",
            "tiers",
            "In every tier, prefixes that differ in model, LoRA id, salt or media share nothing, "
            "and equal ones share.",
            "Lower tiers tend to have keys of their own, from which a field gets left out.",
        ),
        Clause(
            "TIER-3",
            "MUST",
            "tiers",
            "Under the trait `eviction=lru`, a full tier drops its oldest pages, and no more of "
            "them than are needed.",
            "A tier that empties itself whenever it is full hits almost nothing.",
        ),
        Clause(
            "TIER-4",
            "MUST",
            "tiers",
            "A suspended request gives up the device pages that only it holds, if a lower tier "
            "has room. It resumes where it stood.",
            "Suspending is the way to make room without computing a request again.",
        ),
        Clause(
            "TIER-5",
            "MUST",
            "tiers",
            "Under the trait `eviction=lru`, pages of a lower priority are evicted first. Age, "
            "and then tails before heads, decide among equals.",
            "Clients know which prompts will come again.",
        ),
        Clause(
            "TIER-6",
            "MUST",
            "tiers",
            "After a reset nothing is cached in any tier, and reuse then works as before.",
            "Engines reset the cache when the weights change.",
        ),
    ),
)

SCHEDULING = Chapter(
    "Drafts, reserving ahead and reverting",
    "Schedulers reserve slots that may never hold a token of the request.",
    (
        Clause(
            "DRAFT-1",
            "MUST",
            "tiers",
            "After rejected drafts are rewound, the request still has every position that its "
            "next token reads, and no page beyond its tokens.",
            "A window that slid over the drafts has to slide back.",
        ),
        Clause(
            "DRAFT-2",
            "MUST",
            "tiers",
            "A draft becomes reusable only once it is accepted.",
            "Its slot is written again, for another token.",
        ),
        Clause(
            "AHEAD-1",
            "MUST",
            "tiers",
            "Reserving the next step takes nothing from the one that has yet to run, and a "
            "request may end between the two. Its pages may then be held until its step has run.",
            "Overlapped schedulers prepare one step while the device runs the last.",
        ),
        Clause(
            "REVERT-1",
            "MUST",
            "tiers",
            "A reverted step gives back its pages, commits nothing, and can be reserved again.",
            "Schedulers drop requests from a batch after they have reserved for them.",
        ),
    ),
)
