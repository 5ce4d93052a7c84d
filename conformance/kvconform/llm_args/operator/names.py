"""The names of a server's arguments, and telling what a misspelt name was meant to be."""

import re
from difflib import get_close_matches
from functools import lru_cache

from kvconform.llm_args.operator.models import BLOCK, BLOCKS, ServerArgs

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
DOTTED_KEY_MESSAGE = "The server does not read dotted keys. Write each part as a key of its own."

OTHER_SECTIONS = frozenset(
    {
        "attention_dp_config",
        "build_config",
        "cache_transceiver_config",
        "calib_config",
        "cp_config",
        "cuda_graph_config",
        "decoding_config",
        "dwdp_config",
        "extended_runtime_perf_knob_config",
        "kv_cache_compression_config",
        "lora_config",
        "moe_config",
        "multimodal_config",
        "nvfp4_gemm_config",
        "peft_cache_config",
        "quant_config",
        "ray_placement_config",
        "reorder_policy_config",
        "scheduler_config",
        "sparse_attention_config",
        "speculative_config",
        "telemetry_config",
        "torch_compile_config",
    }
)
"""The server's top-level sections that hold no block."""

SERVER_ARGUMENTS = OTHER_SECTIONS | {
    *ServerArgs.model_fields,
    "disable_overlap_scheduler",
    "enable_iter_perf_stats",
    "moe_expert_parallel_size",
    "tensor_parallel_size",
    "trust_remote_code",
}

# The server's top level has a `dtype` of its own, and any tool may have a `policy`.
_AMBIGUOUS = ("dtype", "policy")
_CACHE_SECTIONS = ((BLOCK, "mamba_state_config"), (BLOCK, "block_reuse_config"), (BLOCK,))
_SECTIONS = {section.location: section for section in ServerArgs.sections()}

CACHE_SETTINGS = {
    name: ".".join((*location, name))
    for location in _CACHE_SECTIONS
    for name in _SECTIONS[location].model_fields
    if name not in _AMBIGUOUS
}
"""The path of each setting whose name leaves no doubt that it belongs in the block."""

_BLOCK_BY_LETTERS = {block.replace("_", ""): block for block in BLOCKS}


@lru_cache(maxsize=4096)
def block_meant_by(name: str) -> str | None:
    """The block whose name this is, apart from letter case, separators and a typo or two."""
    letters = re.sub(r"[\W_]", "", name.lower())
    # Other tools have a cache_config or a connection_config, so without "kv" only one letter may
    # be missing.
    cutoff = 0.87 if letters.startswith(("kv", "vk")) else 0.95
    near = get_close_matches(letters[:100], _BLOCK_BY_LETTERS, n=1, cutoff=cutoff)
    return _BLOCK_BY_LETTERS[near[0]] if near else None
