"""Forks, richer drafts, cleared states, new weights, replicas and disaggregation."""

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
        Clause(
            "DRAFT-5",
            "MUST",
            "serving",
            "Drafts that are not kept cost no snapshot: a next turn hits as much as it would if "
            "they had not been proposed.",
            "A reply ends at its stop token, wherever in a run of drafts that falls.",
        ),
    ),
)

STATES = Chapter(
    "First states",
    "A recurrent request that begins from nothing gets a page that another has used. Either the "
    "model ignores what it holds, or the manager clears it.",
    (
        Clause(
            "STATE-1",
            "MUST",
            "serving",
            "Under the trait `clears_states`, a step from position 0 finds zeros in its state "
            "page: however short it is, and after a preemption too.",
            "A kernel that always goes on from its page would begin with a stranger's state.",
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
            "request that was live, waiting or loading. Where one adapter has changed, other KV "
            "may stay.",
            "The tokens are the same, so only the update tells the old KV from the new.",
        ),
        Clause(
            "WEIGHT-2",
            "MUST",
            "serving",
            "A manager may refuse new weights only while a request is live or in a transfer.",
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
        Clause(
            "REPLICA-2",
            "MUST",
            "serving",
            "A transfer counts as ended only once every rank has reported its end. A load that has "
            "failed on one rank has failed on all.",
            "Each rank moves its own share, at its own pace.",
        ),
    ),
)

DISAGGREGATION = Chapter(
    "Disaggregation",
    "One manager prefills a prompt, and keeps its pages as for a save. Another, perhaps with "
    "another block size, loads all but its request's last token asynchronously, and decodes. Each "
    "is addressed by the tables that it has told its connector.",
    (
        Clause(
            "DISAGG-1",
            "MUST",
            "serving",
            "The KV arrives whole for each layer kind: with a last block that is partly filled, "
            "and after a local hit, whose cached pages the load leaves as they are.",
            "A store moves whole blocks, and a prefill server all that it has computed.",
        ),
        Clause(
            "DISAGG-2",
            "MUST",
            "serving",
            "Either side may abort, and the transfer may fail, at any point. Neither gives away a "
            "page while the transfer may use it, and neither loses one.",
            "The two servers learn of each other's troubles late.",
        ),
        Clause(
            "DISAGG-3",
            "MUST",
            "serving",
            "Loads do not starve each other. Requests that each fit the pool alone all get through "
            "their prompts, if each is released when it has.",
            "A request that waits for a load holds pages, and most engines cannot preempt it.",
        ),
    ),
)
