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
        Clause(
            "RETAIN-4",
            "MUST",
            "retention",
            "A block has the priority of the retention range that holds its first token, and "
            "otherwise its request's. Under the trait `eviction=lru`, TIER-5 orders blocks by it.",
            "A client knows that its system prompt will come again, and its question will not.",
        ),
        Clause(
            "RETAIN-5",
            "MUST",
            "retention",
            "A priority with a duration holds for that long after its request lets the page go. "
            "It then becomes 35, whether it was higher or lower, and the page stays cached.",
            "An agent pauses for a tool call, and may never return.",
        ),
        Clause(
            "RETAIN-6",
            "MUST",
            "retention",
            "A hit that names no priority does not lower a block's, or end it sooner. One that "
            "names the same priority and duration starts that duration again. A page that is given "
            "to another block keeps nothing of its old priority or duration.",
            "Every tenant shares the system prompt, and one of them has asked to keep it.",
        ),
        Clause(
            "RETAIN-7",
            "MUST",
            "retention",
            "With `disk_write_through`, a page that is evicted to the host is also copied to a "
            "free page on disk. With `disk_keep_copy_after_restore`, a page that comes back from "
            "disk keeps its place there. A copy counts as cached, and goes when its page leaves "
            "the cache. None is used in place of a page that has been written to since.",
            "A page with a copy can be evicted without a write, but a stale copy is wrong KV.",
        ),
        Clause(
            "RETAIN-8",
            "MUST",
            "retention",
            "Copies that take more of the disk than `disk_protected_copy_fraction` are dropped "
            "before any page that is only on disk.",
            "Otherwise duplicates push out the only copy of a prefix.",
        ),
    ),
)
