"""Shows, with mlx-lm's server alone, that a draft model changes a sliding-window model's reply.

Once a window is full, `trim_prompt_cache` trims no layer and returns 0. `speculative_generate_step`
asks whether it can trim only before the prefill, so the rejected drafts stay in every layer.
"""

import sys

from _mlx_server import serving, verdict

PROMPT = list(range(1, 11))


def drafts_change_the_reply(window: int) -> bool:
    replies = []
    for with_drafts in False, True:
        with serving(window=window, with_drafts=with_drafts) as server:
            replies.append(server.complete(PROMPT, max_tokens=12)[1])
    print(f"A window of {window}: {replies[0]} without drafts, {replies[1]} with them")
    return replies[0] != replies[1]


if __name__ == "__main__":
    sys.exit(verdict(not drafts_change_the_reply(64) and drafts_change_the_reply(8)))
