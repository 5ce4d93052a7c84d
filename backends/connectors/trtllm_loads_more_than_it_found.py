"""Shows that LMCache's connector for TensorRT-LLM loads a whole prompt after finding a part."""

import sys

from _trtllm import first_step, verdict


def asks_for_too_much(stored: int) -> bool:
    key, *_ = first_step(17, stored=stored).retrieve.call_args.args
    print(f"The server has {stored} tokens, and is asked for {key.end}")
    return bool(key.end > stored)


if __name__ == "__main__":
    sys.exit(verdict([asks_for_too_much(stored) for stored in (16, 8)] == [False, True]))
