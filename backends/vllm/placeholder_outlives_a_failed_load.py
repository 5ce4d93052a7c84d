"""Shows, with vLLM's calls alone, that a failed load makes the default scheduler lose count.

The asynchronous scheduler adds a placeholder for the token that a step will sample. When a load in
that step fails, the token is dropped and the request is rewound, but the placeholder stays. The
step that recomputes the prompt is then one token longer than the request.
"""

import sys

from _setup import FULL, PROMPT, add, fail_load, new_scheduler, verdict


def tokens_beyond_the_prompt(*, async_scheduling: bool) -> int:
    scheduler = new_scheduler(FULL, policy="recompute", async_scheduling=async_scheduling)
    add(scheduler, "alice")
    fail_load(scheduler, scheduler.schedule())
    count = scheduler.schedule().num_scheduled_tokens["alice"]
    print(f"{async_scheduling=}: {count} tokens are scheduled, of {len(PROMPT)}")
    return int(count - len(PROMPT))


if __name__ == "__main__":
    control = tokens_beyond_the_prompt(async_scheduling=False)
    sys.exit(verdict(tokens_beyond_the_prompt(async_scheduling=True) > 0 and not control))
