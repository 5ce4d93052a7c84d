"""Shows that LMCache's connector for TensorRT-LLM looks up one key for any salt, LoRA and image."""

import sys
from typing import Any

from _trtllm import first_step, verdict

OTHERS: dict[str, Any] = {"cache_salt": "tenant", "lora_task_id": 1, "multimodal_hashes": [[1] * 8]}

if __name__ == "__main__":
    plain = first_step(16).lookup.call_args
    same = [
        name for name in OTHERS if first_step(16, **{name: OTHERS[name]}).lookup.call_args == plain
    ]
    print(f"These leave the key as it is: {', '.join(same)}")
    sys.exit(verdict(bool(same) and first_step(20).lookup.call_args != plain))
