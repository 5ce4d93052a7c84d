"""What a running server must do, as its clients see it."""

from kvconform.spec.clause import Chapter, Clause

SERVERS = Chapter(
    "Servers",
    "These clauses bind a server that is tested through its OpenAI API, with `--impl=URL`, and "
    "no others bind it. It serves the canary, a model whose reply is a checksum of its own KV "
    "cache. Nobody else uses the server during the run.",
    (
        Clause(
            "SERVE-1",
            "MUST",
            "server",
            "Every token of a reply is the one that the model gives for the prompt and the reply "
            "so far.",
            "Any other token was computed from a wrong key, value or state.",
        ),
        Clause(
            "SERVE-2",
            "MUST",
            "server",
            "A request that its client does not abort ends without an error, and with as many "
            "tokens as it asked for. If it is turned away with status 429 or 503 it is sent "
            "again, and must be served in the end.",
            "The canary never ends a reply itself. A reply that stalls or ends early has been "
            "lost on its way through the scheduler.",
        ),
        Clause(
            "SERVE-3",
            "MUST",
            "server",
            "After aborts and concurrent load, the server still serves a request of full size.",
            "Leaked pages and a scheduler that has stopped admitting show in no other way.",
        ),
        Clause(
            "SERVE-4",
            "MUST",
            "server_hits",
            "`cached_tokens` is at most the longest prefix that the prompt shares with another "
            "request's prompt and reply.",
            "A longer hit has reused the KV of other tokens, or is billed wrongly.",
        ),
        Clause(
            "SERVE-5",
            "MUST",
            "server_hits",
            "With full attention, a lone request whose prompt is at least half shared with that of "
            "the lone request just before it reuses the shared part. The hit is rounded down as "
            "the server's first hits were, and the server has 0.3 seconds to commit it.",
            "Nothing can have been evicted in between, so a miss is a lost entry.",
        ),
        Clause(
            "SERVE-6",
            "MUST",
            "server",
            "Requests that differ in `cache_salt` or in their LoRA adapter share no cached token.",
            "Across salts, a hit tells one tenant what another has sent. Across adapters, it is "
            "the KV of another model.",
        ),
    ),
)
