"""Groups with blocks of their own, draft models, and pools that are sized in bytes."""

from kvconform.spec.clause import Chapter, Clause

GROUPS = Chapter(
    "Groups with blocks of their own",
    "A layer may have blocks that divide the manager's `tokens_per_block`, as the windows of "
    "DeepSeek-V4 do. A window layer may also be never cached: a request then reads it only from "
    "its hit on.",
    (
        Clause(
            "GROUP-1",
            "MUST",
            "group_block_sizes",
            "Each group uses the block size of its layers, and a hit is valid in every group. Hits "
            "are required in steps of the manager's `tokens_per_block`.",
            "A key that is made for small blocks names too few tokens of a large one.",
        ),
        Clause(
            "GROUP-2",
            "MUST",
            "group_block_sizes",
            "A group that is never cached does not shorten a hit. Each request has pages of its "
            "own there.",
            "A lookup that asks every group for its pages would never hit.",
        ),
    ),
)

DRAFT_MODELS = Chapter(
    "A draft model's cache",
    "A draft model such as EAGLE or MTP has layers of its own. Their KV at a position depends on "
    "the token after it too. For a request's last position, that is the one sampled next.",
    (
        Clause(
            "DRAFT-6",
            "MUST",
            "draft_cache",
            "A request reuses a draft layer's KV only if its next token is the same too. It need "
            "not hit the last block of a match, nor a window or state that was kept only before "
            "another token. Snapshots that count from a prompt's end count from one token before "
            "it.",
            "Otherwise the draft model guesses from a token that is not there, and fewer of its "
            "drafts are accepted.",
        ),
        Clause(
            "DRAFT-7",
            "MUST",
            "draft_cache",
            "A draft layer's KV is copied, rewound, moved between tiers and saved together with "
            "the target model's.",
            "It often lies in tensors of its own, which a copy can leave out.",
        ),
    ),
)

BUDGETS = Chapter(
    "A budget in bytes",
    "A manager is given the bytes that each rank has, and layers whose slots differ in size.",
    (
        Clause(
            "BYTE-1",
            "MUST",
            "byte_budget",
            "A page has room for every layer of its group. The device pools, with their reserved "
            "pages, fit into the budget of every rank.",
            "The server runs out of memory at its start, or when the last pages are first used.",
        ),
        Clause(
            "BYTE-2",
            "MUST",
            "byte_budget",
            "The pools leave unused no more than a tenth of the least budget, and one page each.",
            "Memory that no page has is lost to every request.",
        ),
        Clause(
            "BYTE-3",
            "SHOULD",
            "byte_budget",
            "No more than a quarter of a group's page is padding.",
            "Groups that share one size of page pay for the largest.",
        ),
        Clause(
            "BYTE-4",
            "MUST",
            "byte_budget",
            "Ranks with unequal budgets have pools of one size, and so evict and hit alike.",
            "One block table serves all ranks.",
        ),
    ),
)
