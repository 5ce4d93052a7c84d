"""What may be reused, what must be, and when."""

from kvconform.spec.clause import Chapter, Clause

PREFIXES = Chapter(
    "Prefix reuse",
    "A *hit* is the number of tokens that a request need not compute. Tokens are *committed* once "
    "they are reusable: as the policy says or, for a backend without policies, as its `publishes` "
    "trait says. A committed block, partial block or snapshot must hit until it is *evicted*.\n\n"
    "A manager with the capability `cached_pages` is held to three rules. *Lookup*: a hit is the "
    "longest prefix that its listed pages allow. *Entry*: what is committed appears on the list. "
    "*Exit*: a page leaves the list only for a reason that this spec names, such as a need for "
    "room, and no more pages leave than that reason needs. A page that breaks one of the last two "
    "rules stays required, and the next lookup that misses it fails.\n\n"
    "Without a list, any idle page may be evicted by any allocation once memory has run short, and "
    "is then not required until it is hit or committed again. The same holds between two lists. "
    "The report counts such misses under `allowances`. A request whose hit is told late is held to "
    "the least that was required at any time at which it may have been looked up.",
    (
        Clause(
            "REUSE-1",
            "MUST",
            "core",
            "A hit covers only a prefix that an earlier request has computed. Under the trait "
            "`publishes=reserved` it may cover one that is computed in the same step.",
            "Nothing else has the right KV.",
        ),
        Clause(
            "REUSE-2",
            "MUST",
            "core",
            "The last token of a prompt is always computed.",
            "Its logits give the first output, and they are not cached.",
        ),
        Clause(
            "REUSE-3",
            "MUST",
            "reuse",
            "A hit covers every whole block of the prompt's prefix that is committed and need not "
            "have been evicted, however many requests computed it. Without the trait "
            "`keeps_preempted`, preempting a request evicts the pages that only it holds.",
            "A manager that never reuses anything obeys every other clause.",
        ),
        Clause(
            "REUSE-4",
            "MUST",
            "reuse",
            "With `enable_block_reuse` off, or without the `reuse` capability, every hit is 0.",
            "Operators turn reuse off to isolate tenants and to rule the cache out of a fault.",
        ),
        Clause(
            "REUSE-5",
            "MUST",
            "reuse",
            "Live requests that hit the same whole blocks share their pages, unless the trait "
            "`has_pages` is off.",
            "Many requests with one system prompt must fit where a few would without reuse.",
        ),
        Clause(
            "REUSE-6",
            "MUST",
            "reuse",
            "Generated tokens are reusable exactly if the trait `reuses_generated` says so, and "
            "then at the latest when their request has finished. A token that was sampled but "
            "never computed is not.",
            "The next turn of a chat begins with the last reply.",
        ),
        Clause(
            "REUSE-7",
            "MUST",
            "reuse",
            "With the capability `cached_pages`, a hit covers only pages that the manager has "
            "listed.",
            "A page that is not listed is taken to be gone. If it is hit, either the list is "
            "incomplete and hides lost hits, or the page has been given to other contents.",
        ),
    ),
)

PARTIAL = Chapter(
    "Partial blocks",
    "With partial reuse a hit may end inside a block. The request then writes its own tokens into "
    "that block, so it needs a copy, or the block to itself.",
    (
        Clause(
            "PART-1",
            "MUST",
            "reuse",
            "With partial reuse, a hit covers the committed tokens of a partly matched block too, "
            "in steps of `hit_granularity`. This is not required where a full pool had no page "
            "for a copy.",
            "With large blocks, most of a short prompt lies in its last one.",
        ),
        Clause(
            "PART-2",
            "MUST",
            "reuse",
            "Without partial reuse a hit ends at a block boundary, unless the lookup ends with "
            "exactly the tokens of a committed partial block, or the trait `recomputes_in_place` "
            "or the quirk `cut_inside_a_block` applies.",
            "Some kernels and connectors cannot begin inside a block.",
        ),
        Clause(
            "PART-3",
            "MUST",
            "reuse",
            "With `copy_on_partial_reuse` off, a partly matched block is never copied. It is "
            "taken over in place, and only if no other request holds it.",
            "The setting trades hits for copy bandwidth.",
        ),
    ),
)

SCOPES = Chapter(
    "Scopes and media",
    "Equal tokens give equal KV only under the same LoRA adapter and with the same media behind "
    "the placeholders. A salt keeps tenants apart even where their KV would be equal.",
    (
        Clause(
            "SCOPE-1",
            "MUST",
            "reuse",
            "Requests whose scopes differ in any way share nothing. Having no LoRA id differs "
            "from having id 0, and salts are compared whole.",
            "Another adapter's KV is wrong, and a hit tells one tenant what another has sent.",
        ),
        Clause(
            "SCOPE-2",
            "MUST",
            "reuse",
            "Requests whose scopes are equal share as they would with no scope.",
            "Turning reuse off for scoped requests would satisfy SCOPE-1.",
        ),
        Clause(
            "MEDIA-1",
            "MUST",
            "reuse",
            "A hit ends before the first position at which the media differ.",
            "Two images of one size have the same placeholder tokens.",
        ),
        Clause(
            "MEDIA-2",
            "MUST",
            "reuse",
            "Prompts with equal media share through the media and beyond, and all prompts share "
            "the text before it. Items with one digest and two lengths need not count as equal.",
            "Images are the most costly part of a prompt to compute again.",
        ),
    ),
)

PROBES = Chapter(
    "The probe",
    "Routers ask each replica how much of a prompt it has. A probe counts every token that it is "
    "given, and has the same bounds as a hit.",
    (
        Clause(
            "PROBE-1",
            "MUST",
            "reuse",
            "A probe of all but a prompt's last token equals the hit of an admission made "
            "straight afterwards.",
            "A router that is told one thing and gets another sends requests to the wrong replica.",
        ),
        Clause(
            "PROBE-2",
            "MUST",
            "reuse",
            "A probe holds no page, and changes no eviction order, statistic or event.",
            "Every replica is probed for every request, and most never receive it.",
        ),
    ),
)

EVICTION = Chapter(
    "Eviction order",
    "The order of eviction is a backend's own choice. EVICT-1 to EVICT-3 bind only a manager that "
    "declares the trait `eviction=lru`, or, for EVICT-1 and EVICT-3, `leaf_lru`. Under `by_use`, "
    "EVICT-1 binds it where requests do not overlap. `leaf_lru` and `by_use` drop whole leaves, so "
    "EVICT-2 requires of them only that the tail goes first, and EVICT-4 does not bind them.",
    (
        Clause(
            "EVICT-1",
            "MUST",
            "reuse",
            "The prefix that was released longest ago is evicted first. A hit renews what it "
            "reads, and no more. A window page is released when it leaves the window.",
            "A system prompt that every request uses must outlive prompts that came once.",
        ),
        Clause(
            "EVICT-2",
            "MUST",
            "reuse",
            "A prefix loses its blocks from the tail, and no more of them than are needed.",
            "Without its first block, the rest of a prefix is of no use.",
        ),
        Clause(
            "EVICT-3",
            "MUST",
            "reuse",
            "Pages that hold nothing reusable are used before any cached page is evicted.",
            "Otherwise a stream of short requests flushes the cache.",
        ),
        Clause(
            "EVICT-4",
            "SHOULD",
            "reuse",
            "A manager without `eviction=lru` evicts no more than it needs either.",
            "Each page that is dropped early is a hit that may be lost for nothing.",
        ),
    ),
)

POLICIES = Chapter(
    "Commit policies",
    "`kv_cache_config.block_reuse_config.policy` says when a prompt is committed.",
    (
        Clause(
            "POLICY-1",
            "MUST",
            "policies",
            "`all_reusable` commits the whole blocks of each chunk as soon as it has run. They "
            "stay reusable if the request is cancelled.",
            "Requests that arrive together should not each compute their common prefix.",
        ),
        Clause(
            "POLICY-2",
            "MUST",
            "policies",
            "`per_request` and `per_conversation` commit nothing before the final context chunk, "
            "and nothing if the request is cancelled before it. `all_reusable` commits no partial "
            "block until then.",
            "These policies keep memory for prefixes that will be asked for again.",
        ),
        Clause(
            "POLICY-3",
            "MUST",
            "policies",
            "Once the final context chunk has run, the whole prompt is committed, with its "
            "partial last block, while the request is still live.",
            "The next turn of a conversation begins with exactly this prompt.",
        ),
    ),
)
