"""Shows that `ExampleConnector` saves a prompt's first chunk as if it were the whole prompt."""

import sys
from tempfile import TemporaryDirectory

from _engine import BLOCK, Engine, verdict


def comes_back(budget: int) -> bool:
    with TemporaryDirectory() as folder:
        extra = {"shared_storage_path": folder}
        Engine("ExampleConnector", extra, budget=budget).serve("alice")
        try:
            hit, is_right = Engine("ExampleConnector", extra).serve("bob")
        except RuntimeError as error:
            print(f"After chunks of {budget}, the load raises: {error}"[:120])
            return False
    print(f"After chunks of {budget}, {hit} tokens come back {'right' if is_right else 'wrong'}.")
    return is_right


if __name__ == "__main__":
    sys.exit(verdict(comes_back(2048) and not comes_back(2 * BLOCK + 1)))
