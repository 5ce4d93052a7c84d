"""What a manager says about itself."""

from kvconform.spec.clause import Chapter, Clause

STATISTICS = Chapter(
    "Statistics",
    "Blocks are counted in each attention group, and summed. For a backend that declares `stats`, "
    "the counts are checked after every step. A loaded block may count as reused, as missed or as "
    "neither. The checks stop for the rest of a case once a load fails or is cancelled, the "
    "weights change under a live request, or a request has `max_tokens`, skips ahead, or ends or "
    "is preempted with a step pending. They do not run on a model with a layer that has a block "
    "size of its own or is never cached.",
    (
        Clause(
            "STAT-1",
            "MUST",
            "stats",
            "Per iteration and per request: the blocks that a hit reads are reused, whole or "
            "partial; a private copy of a partial one is copied and allocated; and each new block "
            "is allocated, as a miss in prefill and as generation afterwards. "
            "Three quirks excuse other counts. A manager that counts tokens instead counts each "
            "request's tokens and its local hit, once for each time that it begins to run. "
            "`new_hit_tokens` leaves out what a request hits after the manager has preempted it.",
            "Operators size their caches by the hit rate.",
        ),
        Clause(
            "STAT-2",
            "MUST",
            "stats",
            "Counts stay pending until their step is really scheduled. A request that is refused "
            "or withdrawn before it runs, and a reservation that is reverted, count nothing.",
            "A request that is refused ten times would otherwise count its hit ten times.",
        ),
        Clause(
            "STAT-3",
            "MUST",
            "stats",
            "On a recurrent model, each request that runs counts one snapshot hit or one miss.",
            "Block counts leave recurrent groups out, and their snapshots decide the hit.",
        ),
    ),
)

EVENTS = Chapter(
    "Events",
    "With `event_buffer_max_size` set, a manager announces the blocks that it stores and removes. "
    "The suite builds an index from these events alone, as a router would.",
    (
        Clause(
            "EVENT-1",
            "MUST",
            "stats",
            "The index that the events build agrees with the probe on every whole block.",
            "A router with a stale index sends requests to replicas that no longer have them.",
        ),
        Clause(
            "EVENT-2",
            "MUST",
            "stats",
            "An event gives one id for each block of its tokens, and refers only to ids that have "
            "been announced. An id names one prefix in one scope.",
            "A router that removes one tenant's block must not lose another's.",
        ),
    ),
)
