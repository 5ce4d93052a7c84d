"""Forks, richer drafts, new weights and replicas."""

from kvconform.spec.clause import Chapter, Clause

FORKS = Chapter(
    "Forks",
    "A request whose tokens all have their KV becomes two, for parallel samples or beams.",
    (
        Clause(
            "FORK-1",
            "MUST",
            "serving",
            "After a fork, each request reads the KV and the state of its own tokens, whichever "
            "runs first and whichever ends first.",
            "They share a last block or a state, into which both go on to write.",
        ),
        Clause(
            "FORK-2",
            "SHOULD",
            "serving",
            "Forks share the whole blocks of their full-attention layers.",
            "Otherwise a beam costs as much memory as its prompt.",
        ),
    ),
)

DRAFTS = Chapter(
    "Trees of drafts, and drafts on recurrent models",
    "A tree's drafts take consecutive positions in the order in which they are proposed. The KV of "
    "each depends on the drafts that lead to it.",
    (
        Clause(
            "DRAFT-3",
            "MUST",
            "serving",
            "The accepted path of a tree lies at consecutive positions afterwards. No rejected "
            "branch is read or becomes reusable.",
            "The path's KV was written elsewhere, perhaps in pages that are now given back.",
        ),
        Clause(
            "DRAFT-4",
            "MUST",
            "serving",
            "A step with drafts has a state page for each of its positions. The state after the "
            "last accepted token goes on, and no other of them becomes a snapshot.",
            "A state cannot be rewound.",
        ),
    ),
)

WEIGHTS = Chapter(
    "New weights",
    "The model's weights change, as in RL training, or a LoRA id is bound to another adapter.",
    (
        Clause(
            "WEIGHT-1",
            "MUST",
            "serving",
            "No KV of the old weights is read afterwards: from no tier, from no store, and by no "
            "request that was live or waiting. Where one adapter has changed, other KV may stay.",
            "The tokens are the same, so only the update tells the old KV from the new.",
        ),
        Clause(
            "WEIGHT-2",
            "MUST",
            "serving",
            "A manager may refuse new weights only while a request is live.",
            "Some servers drain first, but every one has to be able to go on.",
        ),
    ),
)

REPLICAS = Chapter(
    "Replicas",
    "Tensor-parallel ranks each run a copy of the manager.",
    (
        Clause(
            "REPLICA-1",
            "MUST",
            "serving",
            "Given the same calls, copies in processes with different hash seeds give the same "
            "hits, grants, preemptions and page counts.",
            "Ranks that disagree on a batch wait for each other for ever.",
        ),
    ),
)
