"""Shows that LMCache's connector for TensorRT-LLM saves a whole prompt after its first chunk."""

import sys

from _trtllm import first_step, verdict


def saves_too_much(chunk: int) -> bool:
    key, _, (pages,), *_ = first_step(16, chunk=chunk).store.call_args.args
    print(f"After {chunk} tokens it saves {key.end}, from {len(pages)} pages")
    return bool(key.end > chunk)


if __name__ == "__main__":
    sys.exit(verdict([saves_too_much(chunk) for chunk in (16, 8)] == [False, True]))
