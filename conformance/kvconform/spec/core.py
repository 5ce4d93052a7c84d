"""What every manager must do."""

from kvconform.spec.clause import Chapter, Clause

CALLS = Chapter(
    "Calls",
    "The suite makes only valid calls, as the adapter guide describes them. "
    "These clauses are checked in every case.",
    (
        Clause(
            "CALL-1",
            "MUST",
            "core",
            "A valid call returns. It does not raise, hang, skip the test or end the process.",
            "A crash in the cache manager takes every request in the engine with it.",
        ),
        Clause(
            "CALL-2",
            "MUST",
            "core",
            "Each answer has the protocol's form. A grant names a live request, begins where that "
            "request stands and covers only tokens that the manager has been given. It may begin "
            "later if the request is listed as `skipped`, and the tokens in between are then held "
            "to REUSE-1 as a hit is.",
            "A grant that skips or repeats positions leaves KV missing or misplaced.",
        ),
        Clause(
            "CALL-3",
            "MUST",
            "core",
            "A manager uses the block size that it was given, puts each layer in one group of "
            "its own kind, and gives every group room for `max_tokens` tokens, and for its share "
            "of each lower tier. No tier exceeds its quota. Under `pool_ratio` the groups' shares "
            "may differ.",
            "Kernels and connectors read the same settings, and address memory by them.",
        ),
    ),
)

CONTENTS = Chapter(
    "Contents",
    "The suite plays the model. For each token that it computes, it writes a fingerprint of the "
    "layer, the scope, the media and all tokens so far into the slot that the manager named. In "
    "every step of every case it reads back all that each running request may read.",
    (
        Clause(
            "KV-1",
            "MUST",
            "core",
            "Every position that a request may read holds what computing it from scratch would "
            "have put there.",
            "A model that reads the wrong keys goes on talking, and nothing else shows it.",
        ),
        Clause(
            "KV-2",
            "MUST",
            "core",
            "No write changes a slot that a live request still needs.",
            "A page that is freed early, or shared for writing, corrupts a request that did "
            "nothing wrong.",
        ),
    ),
)

PAGES = Chapter(
    "Pages",
    "Requests *fit* when the pool would hold all their tokens with nothing shared, plus one page "
    "for each copy of a partial block and the declared `spare_pages`. A request that has "
    "`max_tokens` counts as if it had generated and reserved them all. Every case ends by "
    "overwriting the memory that no request holds, releasing every request, and filling the "
    "pool again.",
    (
        Clause(
            "PAGE-1",
            "MUST",
            "core",
            "Every position that a request computes or may read has a slot in its group's pool. "
            "The table grows as the request does, in decode too.",
            "A table that stops growing sends new tokens into the prompt's last block.",
        ),
        Clause(
            "PAGE-2",
            "MUST",
            "core",
            "While all live requests fit, none is refused or preempted, and one that is asked "
            "for is granted tokens within three steps. Idle cached pages give way.",
            "A request that is refused although there is room waits for ever.",
        ),
        Clause(
            "PAGE-3",
            "MUST",
            "core",
            "No page is ever lost. Once all requests are released, however and whenever they "
            "ended, none is in use and a new request can have the whole pool.",
            "A leak of one page per abort empties a pool within hours.",
        ),
        Clause(
            "PAGE-4",
            "MUST",
            "core",
            "The counts of `usage` add up to the pool. The pages in use are at least those that "
            "requests read, and at most those that their reserved tokens need. Without the trait "
            "`has_pages`, the counts need only add up.",
            "Schedulers admit by these counts, and paging is pointless if requests hoard.",
        ),
        Clause(
            "PAGE-5",
            "SHOULD",
            "reuse",
            "A prompt that fits an empty pool also runs when it has a hit.",
            "Copying a partly matched block takes one page more, which a full pool never has.",
        ),
        Clause(
            "PAGE-6",
            "MUST",
            "core",
            "A manager preempts or swaps out no more requests than it needs. A step has too many "
            "victims if each of them, taken alone, would fit beside the requests that go on.",
            "Each victim is computed again, so a manager that drops a whole batch for want of one "
            "page makes no progress under load.",
        ),
        Clause(
            "PAGE-7",
            "MUST",
            "makes_room",
            "Under the trait `makes_room`, requests that each fit alone all finish, however many "
            "run at once.",
            "When every running request needs a page and none is free, nobody else will end one.",
        ),
        Clause(
            "PAGE-8",
            "MUST",
            "reuse",
            "A request may wait while another, in the same steps, computes a prefix of both. "
            "It goes on once that one has ended, for whatever reason.",
            "Waiting saves the second computation, but nobody else will finish an aborted prefix.",
        ),
    ),
)
