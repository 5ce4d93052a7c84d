"""What a manager must tell a KV connector."""

from kvconform.spec.clause import Chapter, Clause

CONNECTORS = Chapter(
    "Connectors",
    "A connector moves KV to and from a store outside the manager. The suite brings its own. It "
    "loads into the pages that it was told about, so a wrong table shows as wrong contents.",
    (
        Clause(
            "CONN-1",
            "MUST",
            "connector",
            "A connector that matches nothing changes nothing: each step has the same block "
            "counts and hits as without one. After an external match too, the table grows at "
            "every block boundary. Under `eviction=unspecified`, hits may differ after an "
            "eviction. Hits on replies may differ if only the manager without a connector has the "
            "trait `reuses_generated`, as in TensorRT-LLM 1.4.",
            "Attaching a connector switches engines to code paths that few tests reach.",
        ),
        Clause(
            "CONN-2",
            "MUST",
            "connector",
            "The connector is asked about each request, with the local hit. The tokens that it "
            "offers are not computed again, except the prompt's last.",
            "A manager that ignores its connector obeys every other clause.",
        ),
        Clause(
            "CONN-3",
            "MUST",
            "connector",
            "The connector's copy of each table, built from what it has been told, names the "
            "pages that the request uses.",
            "A connector saves and loads by that copy.",
        ),
        Clause(
            "CONN-4",
            "MUST",
            "connector",
            "The connector is told the block size that the manager uses.",
            "Otherwise it waits for blocks that never come, or writes across them.",
        ),
        Clause(
            "CONN-5",
            "MUST",
            "connector",
            "The connector is given the request's tokens, scope and media, whole.",
            "A store that is keyed without them mixes adapters, tenants and images.",
        ),
        Clause(
            "CONN-6",
            "MUST",
            "connector",
            "A request with an asynchronous load gets its pages, keeps them, and runs only once "
            "the load is reported as done. Until then no other request hits them.",
            "They hold nothing yet.",
        ),
        Clause(
            "CONN-7",
            "MUST",
            "connector",
            "The connector hears of each request that ends, with its table. If it asks for the "
            "pages to be kept, nothing overwrites them until it reports the save as done.",
            "A save that reads recycled pages poisons the store for every later reader.",
        ),
        Clause(
            "CONN-8",
            "MUST",
            "connector",
            "A request that ends during its load keeps its pages until the load has ended, and "
            "gives them back then.",
            "The transfer writes to them whether or not anyone still waits for it.",
        ),
        Clause(
            "CONN-9",
            "MUST",
            "connector",
            "Where a trait says that the manager recovers from a failed load, the tokens are "
            "computed instead. No request goes on with, or later hits, what the load wrote or "
            "what a step computed from it.",
            "Stores lose data, and garbage that reaches the cache outlives the request.",
        ),
    ),
)

STORES = Chapter(
    "A backend's own store",
    "A backend's own connector can be tested too. The suite gives several managers the same store, "
    "and judges by hits and contents alone. It knows nothing of the store's keys.",
    (
        Clause(
            "STORE-1",
            "MUST",
            "connector",
            "Once a request has finished and the transfers under way have ended, its prompt's "
            "whole blocks are hit under the same scope and media: by its own manager after an "
            "eviction, and with `shares_store` by a new one of the same model. That includes the "
            "blocks that it found in the local cache, such as those of an earlier reply.",
            "That is what a store is for.",
        ),
        Clause(
            "STORE-2",
            "MUST",
            "connector",
            "Another model, data type, LoRA id, salt, media or position of media hits nothing of "
            "it.",
            "A store outlives the process that knew which weights it ran.",
        ),
        Clause(
            "STORE-3",
            "MUST",
            "connector",
            "A manager with another tensor layout, block size or number of ranks either misses or "
            "loads the KV in its own form. Each rank loads its own share.",
            "Entries of equal size may hold their bytes in another order.",
        ),
        Clause(
            "STORE-4",
            "MUST",
            "connector",
            "An entry that is cut short, missing, or evicted between lookup and load gives a miss "
            "or a failed load, on every rank if it was the share of one. The request is then "
            "computed, and nobody reads wrong KV.",
            "Writers are killed, disks fill up, and stores evict.",
        ),
        Clause(
            "STORE-5",
            "MUST",
            "connector",
            "Every lookup, load and save comes to an end, also if its request has ended first. "
            "The suite waits for 100 empty steps, over about five seconds.",
            "Otherwise a request waits for ever, or its pages never come back.",
        ),
        Clause(
            "STORE-6",
            "MUST",
            "lora_names",
            "Managers that give one LoRA id to adapters of different names share none of their KV.",
            "Each engine numbers its adapters as it loads them, and the store serves many engines.",
        ),
        Clause(
            "STORE-7",
            "MUST",
            "connector",
            "A store that has reached its limit makes room. The prompt that was saved last is hit, "
            "if it takes at most half of the store.",
            "Otherwise a store serves only what it was given in its first hour.",
        ),
    ),
)
