"""Shows, with mlx-lm's server alone, that with a draft model a cache hit loses a token.

`speculative_generate_step` yields the model's own token before it computes it. If a reply ends
there, `_serve_single` caches it under a key that is one token longer than its KV. Every hit on that
entry then lacks its last token, even one that is trimmed back into the prompt.
"""

import sys

from _mlx_server import serving, verdict

FIRST, SECOND = [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 9]


def hit_changes_the_reply(*, with_drafts: bool) -> bool:
    with serving(with_drafts=with_drafts) as server:
        _, cold = server.complete(SECOND, max_tokens=8)
    with serving(with_drafts=with_drafts) as server:
        server.complete(FIRST, max_tokens=4)
        hit, warm = server.complete(SECOND, max_tokens=8)
    print(f"{'With' if with_drafts else 'Without'} drafts: {cold}, after a hit of {hit}: {warm}")
    return cold != warm


if __name__ == "__main__":
    is_sound_without = not hit_changes_the_reply(with_drafts=False)
    sys.exit(verdict(is_sound_without and hit_changes_the_reply(with_drafts=True)))
