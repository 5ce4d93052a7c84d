"""Shows that LMCache serves KV across LoRA adapters and data types."""

import sys
from typing import Any

from _engine import BLOCK, Engine, verdict
from _lmcache import server
from vllm.lora.request import LoRARequest


def serve(
    what: str, extra: dict[str, Any], engine: dict[str, Any], **details: Any
) -> tuple[int, bool]:
    instance = Engine("LMCacheMPConnector", extra, **engine)
    hit, is_right = instance.serve(what, **details)
    instance.close()
    print(f"{what}: a hit of {hit}, which holds {'the same' if is_right else 'other'} values")
    return hit, is_right


if __name__ == "__main__":
    with server(BLOCK) as extra:
        serve("first", extra, {})
        control = serve("again", extra, {})
        adapter = LoRARequest("adapter", 1, "/adapter")
        lora_hit = serve("LoRA", extra, {}, lora_request=adapter)[0]
        is_right_in_bfloat16 = serve("bfloat16", extra, {"dtype": "bfloat16"})[1]
    sys.exit(verdict(all(control) and (lora_hit > 0 or not is_right_in_bfloat16)))
