"""The settings with which an operator chooses what stays cached."""

from kvconform.spec.clause import Chapter, Clause

RETENTION = Chapter(
    "Retention",
    "These settings came with TensorRT-LLM 1.4. Each has a capability of its own.",
    (
        Clause(
            "RETAIN-1",
            "MUST",
            "retention",
            "With `drop_extended_turns`, a turn first makes its record. It then releases each "
            "record of its conversation whose tokens begin its own. `max_num_turns` limits the "
            "rest.",
            "Sub-agents share their parent's id, and their turns would push out the parent's.",
        ),
        Clause(
            "RETAIN-2",
            "MUST",
            "retention",
            "With `block_reuse_config.enable_branch_snapshot`, a prompt that leaves the committed "
            "tokens keeps its windows and its state at the block boundary at or before the fork.",
            "A shared system prompt ends inside every prompt, where no minimum snapshot lies.",
        ),
        Clause(
            "RETAIN-3",
            "MUST",
            "retention",
            "An evicted page moves to a lower tier if its priority is at least "
            "`cold_tier_offload_min_priority`. Otherwise it leaves the cache.",
            "Prompts that will not come again would cost bandwidth, and push others out.",
        ),
    ),
)
