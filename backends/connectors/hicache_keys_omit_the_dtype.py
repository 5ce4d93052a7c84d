"""Shows that HiCache's file back end has no data type in its keys."""

import sys
from tempfile import TemporaryDirectory
from typing import Any

import sglang
import torch

from kvconform.adapters.stand_ins import stand_in_if_missing

stand_in_if_missing("torchvision")

from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig  # noqa: E402


def back_end(folder: str) -> Any:
    """All that an engine tells its back end. None of it is about the data type."""
    config = HiCacheStorageConfig(
        **dict.fromkeys(("tp_rank", "pp_rank", "attn_cp_rank"), 0),
        **dict.fromkeys(("tp_size", "pp_size", "attn_cp_size"), 1),
        **dict.fromkeys(("is_mla_model", "enable_storage_metrics", "is_page_first_layout"), False),
        model_name="model",
        extra_config={"file_storage_path": folder},
    )
    return HiCacheFile(config)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        back_end(folder).set("page", torch.ones(4, dtype=torch.float16))
        found = back_end(folder).get("page", torch.zeros(4, dtype=torch.bfloat16))
        print(f"Ones that were saved in float16 are loaded in bfloat16 as {found}.")
    shows = found is not None
    print(f"SGLang {sglang.__version__}: the bug {'shows' if shows else 'does not show'}.")
    sys.exit(not shows)
