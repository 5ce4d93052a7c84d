"""Shows that `ExampleConnector` looks up one length of a prompt, and loads another."""

import sys
from tempfile import TemporaryDirectory

from _engine import BLOCK, PROMPT, Engine, verdict


def is_served(length: int) -> bool:
    with TemporaryDirectory() as folder:
        extra = {"shared_storage_path": folder}
        Engine("ExampleConnector", extra).serve("alice", PROMPT[: 2 * BLOCK + 2])
        try:
            hit, _ = Engine("ExampleConnector", extra).serve("bob", PROMPT[:length])
        except FileNotFoundError:
            print(f"A prompt of {length} tokens is offered a hit, and its load finds no file.")
            return False
    print(f"A prompt of {length} tokens reuses {hit}.")
    return True


if __name__ == "__main__":
    sys.exit(verdict(is_served(3 * BLOCK) and not is_served(3 * BLOCK + 1)))
