"""Shows, with mlx-lm's server alone, that a prompt which equals a cached key ends generation.

`fetch_nearest_cache` leaves no token of such a prompt to compute. `insert_segments` then raises in
the one thread that generates, so every later request fails too.
"""

import sys

from _mlx_server import serving, verdict

PROMPT = [1, 2, 3, 4]


def survives(extra: list[int]) -> bool:
    with serving() as server:
        _, reply = server.complete(PROMPT, max_tokens=3)
        try:
            server.complete(PROMPT + reply + extra, max_tokens=1)
            server.complete([9, 8, 7], max_tokens=1)
        except RuntimeError as error:
            print(f"The prompt, its reply and {extra}: {error}")
            return False
        print(f"The prompt, its reply and {extra}: served")
        return True


if __name__ == "__main__":
    sys.exit(verdict(survives([5]) and not survives([])))
