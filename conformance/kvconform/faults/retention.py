"""Managers that keep or drop the wrong pages, for all that their settings ask."""

from dataclasses import replace
from typing import Any, ClassVar

from kvconform.faults.bases import Misconfigured
from kvconform.faults.hooks import Hooked, Unscoped
from kvconform.faults.registry import fault
from kvconform.protocol import Setup
from kvref.request import Request

_OFFLOADED = "only_pages_of_enough_priority_are_offloaded[shape=llama,priority={}]"


@fault(
    "conversation-is-its-id-alone",
    "CONV-8",
    "two_tenants_use_one_conversation_id[shape=gemma,field=lora]",
)
class ConversationIsItsIdAlone(Unscoped):
    """One tenant's turn releases the record of another that uses the same id."""


@fault(
    "extended-turns-are-kept",
    "RETAIN-1",
    "sub_agent_leaves_its_parents_turn_alone[shape=gemma,turns=2,edge=0]",
)
class ExtendedTurnsAreKept(Misconfigured):
    """`drop_extended_turns` is ignored, so a sub-agent's turns push out its parent's."""

    overrides: ClassVar[dict[str, Any]] = {"block_reuse_config": {"drop_extended_turns": False}}


@fault(
    "dropping-turns-lifts-the-limit",
    "RETAIN-1",
    "turns_that_extend_nothing_are_limited[shape=gemma,turns=2,then=edited]",
)
class DroppingTurnsLiftsTheLimit(Hooked):
    """With `drop_extended_turns`, a record that no turn extends is kept for ever."""

    def __init__(self, setup: Setup) -> None:
        cache = setup.llm_args["kv_cache_config"]
        if (reuse := cache.get("block_reuse_config", {})).get("drop_extended_turns"):
            cache = cache | {"block_reuse_config": reuse | {"max_num_turns": 2**31}}
        super().__init__(replace(setup, llm_args={**setup.llm_args, "kv_cache_config": cache}))


@fault(
    "only-states-are-kept-at-forks",
    "RETAIN-2",
    "third_prompt_resumes_at_the_fork_of_two[shape=gemma,policy=per_request,edge=-1]",
)
class OnlyStatesAreKeptAtForks(Hooked):
    """A model with windows and no recurrent layer takes no branch snapshot."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        return branch if self.states else 0


class Shifted(Hooked):
    """Runs with another `cold_tier_offload_min_priority` than it was given."""

    shift: ClassVar[int]

    def __init__(self, setup: Setup) -> None:
        cache, key = dict(setup.llm_args["kv_cache_config"]), "cold_tier_offload_min_priority"
        if key in cache:
            cache[key] += self.shift
        super().__init__(replace(setup, llm_args={**setup.llm_args, "kv_cache_config": cache}))


@fault("least-priority-is-not-offloaded", "RETAIN-3", _OFFLOADED.format(50))
class LeastPriorityIsNotOffloaded(Shifted):
    """A page is offloaded only above the least priority, and not at it."""

    shift = 1


@fault("every-priority-is-offloaded", "RETAIN-3", _OFFLOADED.format(49))
class EveryPriorityIsOffloaded(Shifted):
    """The least priority is ignored."""

    shift = -100
