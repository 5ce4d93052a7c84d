"""Models that mix layer kinds, and the conversations that run on them."""

from kvconform.spec.clause import Chapter, Clause

LAYERS = Chapter(
    "Layer kinds",
    "A token of a *window* layer reads the first `sinks` positions and the last `window`, its own "
    "included. A *recurrent* layer reads the state after the previous token, and a step stores "
    "only the state after its last. A *compressed* layer reads every position, and has one entry "
    "for each `ratio` tokens. KV-1 and KV-2 cover all of them, so a hit restores exactly the state "
    "of its position, and no later step changes a snapshot.",
    (
        Clause(
            "HYB-1",
            "MUST",
            "hybrid",
            "A hit ends only where every group has all that the next token reads.",
            "A window that has been overwritten, or another position's state, is wrong KV.",
        ),
        Clause(
            "HYB-2",
            "MUST",
            "hybrid",
            "A hit is the longest prefix at which every group has all that it needs, even where a "
            "shorter one would not do. Inside a block, this is required only if no two committed "
            "blocks part ways there.",
            "Hits are not monotonic in length: 128 tokens can be reusable while their first 96 "
            "are not.",
        ),
        Clause(
            "HYB-3",
            "MUST",
            "hybrid",
            "Pages that have left the window are given back by the next reservation, unless the "
            "trait `sheds_windows` is off. A request holds at most three pages of recurrent state.",
            "Memory that stays flat, however long a request decodes, is the point of these layers.",
        ),
    ),
)

SNAPSHOTS = Chapter(
    "Minimum snapshots",
    "These clauses bind backends with policies. Minimum snapshots are on when reuse is on and the "
    "policy in effect is not `all_reusable`. With a recurrent group, `all_reusable` acts as "
    "`per_request`.",
    (
        Clause(
            "SNAP-1",
            "MUST",
            "hybrid",
            "A minimum snapshot keeps only the window pages needed to resume at its end, or one "
            "token earlier. Full-attention and sink pages are all kept. With "
            "`enable_branch_snapshot`, a prompt may take a second at a fork.",
            "Window pages from the middle of a prompt fill the pool and are seldom hit.",
        ),
        Clause(
            "SNAP-2",
            "MUST",
            "hybrid",
            "A recurrent model commits at each snapshot point, in mid-prefill too, and nowhere "
            "else. The points are the multiples of `periodic_snapshot_interval` (except under "
            "`per_conversation`) and the offsets from the prompt's start and end. The quirk "
            "`one_snapshot_a_block` requires only the latest in each block.",
            "A state is large, and cannot be cut back to an earlier position.",
        ),
        Clause(
            "SNAP-3",
            "MUST",
            "hybrid",
            "With `enable_branch_snapshot`, a prompt that leaves the committed tokens takes a "
            "snapshot there, or at the block boundary just before.",
            "Where two prompts have forked, a third is likely to.",
        ),
        Clause(
            "SNAP-4",
            "SHOULD",
            "hybrid",
            "A manager that runs `all_reusable` as `per_request` warns its operator.",
            "A setting that is silently overridden hides why hits are low.",
        ),
        Clause(
            "SNAP-5",
            "MUST",
            "hybrid",
            "The final chunk of a `prefill_only` request moves its last page and its state into "
            "the cache. It makes no copy.",
            "A prefill server never writes to them again.",
        ),
    ),
)

CONVERSATIONS = Chapter(
    "Conversations",
    "`per_conversation` is `per_request` with early freeing. When a turn's prefill ends it leaves "
    "a *record* of the window pages and the state needed to resume there. Each conversation keeps "
    "its last `max_num_turns` records, whether or not its turns extend each other, unless "
    "`drop_extended_turns` is set.",
    (
        Clause(
            "CONV-1",
            "MUST",
            "conversations",
            "The conversation id is no part of the cache key. A request without one behaves as "
            "under `per_request`.",
            "Conversations share system prompts.",
        ),
        Clause(
            "CONV-2",
            "MUST",
            "conversations",
            "What a record lists stays reusable until the record is released, unless memory runs "
            "short. The oldest record is released only when a later turn's prefill has ended: a "
            "turn that is cancelled before that leaves the records alone.",
            "A retried turn needs the one before it.",
        ),
        Clause(
            "CONV-3",
            "MUST",
            "conversations",
            "Releasing a record frees at once each listed page that no other record lists and no "
            "request holds. Full-attention and sink pages stay.",
            "An outdated turn would otherwise push out other conversations' latest.",
        ),
        Clause(
            "CONV-4",
            "MUST",
            "conversations",
            "A request that arrives during the prefill of its conversation's active turn runs "
            "correctly, gives one warning, and is not tracked. One that arrives during decode, "
            "or after a cancel, is no overlap. A manager that tells a hit late may decide, and "
            "warn, at each attempt to schedule the request.",
            "Clients retry and fan out, and neither turn should lose its pages for it.",
        ),
        Clause(
            "CONV-5",
            "MUST",
            "conversations",
            "Records pin nothing: they never cause a refusal.",
            "Abandoned conversations would otherwise deadlock the pool.",
        ),
        Clause(
            "CONV-6",
            "SHOULD",
            "conversations",
            "Pages that a record lists are evicted after other idle pages of their group.",
            "They are the ones that a next turn is known to want.",
        ),
        Clause(
            "CONV-7",
            "MUST",
            "conversations",
            "Closing a conversation releases all its records, and its id can begin a new one.",
            "A client that has said goodbye should not cost memory.",
        ),
        Clause(
            "CONV-8",
            "SHOULD",
            "conversations",
            "Requests with one conversation id and different scopes are in different "
            "conversations. Neither releases the other's records, or overlaps its turn.",
            "Clients choose the ids. A tenant that uses another's could otherwise free its pages.",
        ),
    ),
)
