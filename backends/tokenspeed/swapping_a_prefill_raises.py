"""Shows, with TokenSpeed's calls alone, that KV events can make `next_execution_plan` raise.

A request's first chunk computes the event hashes of its whole prompt. If the request is retracted
between two chunks, inside a page, `registerKvEventPublication` asserts that it has only those of
the pages that it has computed.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import sys

from _plans import new_scheduler, serve, verdict
from tokenspeed_scheduler import AttnKind

WINDOW = {"attn_kind": AttnKind.SlidingWindow, "sliding_window_tokens": 128}
PROMPTS = {"alice": [1] * 6000, "bob": [2] * 20000, "carol": [3] * 17000}
REPLY = 5000
"""More than the 4096 tokens that admission reserves, so that a request may be retracted."""


def error(events: bool) -> str | None:
    try:
        serve(new_scheduler(700, WINDOW, enable_kv_cache_events=events), PROMPTS, REPLY)
    except RuntimeError as raised:
        return str(raised).partition(" at /")[0]
    return None


def main() -> int:
    errors = {"off": error(events=False), "on": error(events=True)}
    for switch, message in errors.items():
        print(f"events {switch}: {message or 'all three finish'}")
    return verdict(errors == {"off": None, "on": "the tail's parent page has its KV event hash"})


if __name__ == "__main__":
    sys.exit(main())
