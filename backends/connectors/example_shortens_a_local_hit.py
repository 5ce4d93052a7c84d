"""Shows that `ExampleConnector` offers a negative number of tokens, which shortens vLLM's hit."""

import sys
from tempfile import TemporaryDirectory

from _engine import BLOCK, PROMPT, Engine, verdict


def local_hit(*, has_shorter_entry: bool) -> int:
    with TemporaryDirectory() as folder:
        engine = Engine("ExampleConnector", {"shared_storage_path": folder})
        if has_shorter_entry:
            engine.serve("elder", PROMPT[: 2 * BLOCK + 2])
        engine.serve("alice")
        hit, _ = engine.serve("bob", PROMPT[: 3 * BLOCK + 1])
    stored = "with" if has_shorter_entry else "without"
    print(f"Of {3 * BLOCK} cached tokens, bob reuses {hit} {stored} a shorter entry in the store.")
    return hit


if __name__ == "__main__":
    hits = local_hit(has_shorter_entry=False), local_hit(has_shorter_entry=True)
    sys.exit(verdict(hits == (3 * BLOCK, 2 * BLOCK)))
