"""Shows that `ExampleConnector` serves one model's, salt's or adapter's KV to another."""

import sys
from tempfile import TemporaryDirectory

from _engine import Engine, verdict
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        extra = {"shared_storage_path": folder}
        Engine("ExampleConnector", extra).serve("alice")
        adapter = LoRARequest("adapter", 1, "/adapter")
        hits = {
            "model": Engine("ExampleConnector", extra, model="other").serve("bob"),
            "salt": Engine("ExampleConnector", extra).serve("bob", cache_salt="other"),
            "LoRA": Engine("ExampleConnector", extra).serve("bob", lora_request=adapter),
        }
    for what, (hit, _) in hits.items():
        print(f"Another {what} reuses {hit} tokens.")
    sys.exit(verdict(any(hit for hit, _ in hits.values())))
