"""Settings that sit at the wrong level, as one slipped indent leaves them."""

from difflib import get_close_matches

from kvconform.config.operator.releases import SPANS
from kvref.config import LlmArgs, Problem
from kvref.config.problem import dotted

# The server's top level has a `dtype` of its own, and any tool may have a `policy`.
_AMBIGUOUS = ("dtype", "policy")
_HOMES = {key.rpartition(".")[2]: key for key in SPANS if "=" not in key}
_SERVER_ARGUMENTS = {
    *LlmArgs.model_fields,
    "attention_dp_config",
    "cache_transceiver_config",
    "context_parallel_size",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "enable_iter_perf_stats",
    "moe_config",
    "moe_expert_parallel_size",
    "pipeline_parallel_size",
    "scheduler_config",
    "speculative_config",
    "tensor_parallel_size",
    "trust_remote_code",
}


def home_of(name: str) -> str | None:
    """Where in the block a key belongs, if its name leaves no doubt that it does."""
    return None if name in _AMBIGUOUS else _HOMES.get(name)


def with_better_hint(problem: Problem) -> Problem:
    """The models know neither the server's other arguments nor other releases' keys."""
    if not problem.message.startswith("unknown key."):
        return problem
    name = str(problem.path[-1])
    if name in _SERVER_ARGUMENTS:
        hint = f"It belongs at the top level, beside {problem.path[0]}. Move it there."
    elif problem.path[0] != "kv_cache_config" or "Move it there" in problem.message:
        return problem
    elif near := get_close_matches(name[:100].lower(), _HOMES, n=1, cutoff=0.9):
        home = _HOMES[near[0]]
        is_sibling = home == dotted((*problem.path[1:-1], near[0]))
        hint = f"Did you mean {near[0] if is_sibling else f'kv_cache_config.{home}'}?"
    else:
        return problem
    return problem._replace(message=f"unknown key. {hint}")
