"""Shows, with TokenSpeed's calls alone, that a swapped-out request never caches its prefix again.

Without a host cache, a retracted request's pages go to the snapshot pool, which has no keys. They
come back as private pages, while the request's record still says that they have been published.
So its conversation's next turn loses all from the first page that was evicted in the meantime.
"""

import sys

from _plans import SAMPLE, new_scheduler, serve, verdict

PAGES = 200
REPLY = 11000
PROMPTS = {"alice": [1] * 1000, "bob": [2] * 1000}


def next_hit(host_pages: int) -> int:
    """The two outgrow the pool. Alice is swapped out until Bob has finished, and so ends last."""
    scheduler = new_scheduler(PAGES, num_host_pages=host_pages)
    serve(scheduler, PROMPTS, REPLY)
    return serve(scheduler, {"again": [*PROMPTS["alice"], *[SAMPLE] * REPLY]})["again"]


def main() -> int:
    with_host, without = next_hit(4 * PAGES), next_hit(0)
    print(f"with a host cache: alice's next turn skips {with_host} tokens")
    print(f"without: {without}, although she has just ended with all of them on the device")
    return verdict(without < with_host)


if __name__ == "__main__":
    sys.exit(main())
