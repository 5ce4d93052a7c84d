"""A case: a configuration, what it needs of a backend, and a script of operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvconform.driver.config import Config, Subject
from kvconform.protocol import Capability, Declaration
from kvconform.sim.loop import Loop
from kvconform.sim.sim import Sim
from kvconform.spec import CLAUSES, PROFILES

CAPABILITIES_BY_PROFILE = {
    profile: {Capability(name) for name in names.split()}
    for profile, names in {
        "reuse": "reuse partial_reuse enable_block_reuse enable_partial_reuse "
        "copy_on_partial_reuse lora salt media probe",
        "policies": "policies",
        "hybrid": "window window_mixes sinks recurrent compressed branch_snapshots prefill_only",
        "conversations": "conversations close_conversation",
        "stats": "stats events",
        "connector": "connector connector_mixes store",
        "tiers": "host_tier disk_tier suspend priorities reset drafts run_ahead revert",
        "serving": "dtype layouts ranks fork tree_drafts recurrent_drafts weight_updates replicas "
        "disaggregated",
        "lora_names": "lora_names",
        "max_tokens": "max_tokens",
        "scales": "scales",
        "cached_pages": "cached_pages",
        "group_block_sizes": "group_block_sizes",
        "clock": "clock",
        "byte_budget": "byte_budget",
        "draft_cache": "draft_cache",
        "retention": "drop_extended_turns window_branch_snapshots offload_priority "
        "retention_ranges disk_copies config_1_4",
    }.items()
}
"""A case that needs one of these capabilities is in that profile or a later one, never in `core`.

A released profile gains no capability, as `--require` would then fail an adapter that it passed.
"""


@dataclass(frozen=True)
class Case:
    id: str
    clauses: tuple[str, ...]
    config: Config
    script: Callable[[Sim], None]
    capabilities: frozenset[Capability] = frozenset()
    """The capabilities that it needs, beyond those that its configuration needs."""
    traits: Mapping[str, object] = field(default_factory=dict)
    """The traits that its manager must have. A tuple gives a choice."""
    chunk: int | None = None
    seed: int | None = None
    """A seed to use in place of the run's."""
    is_random: bool = False
    """Whether its steps are drawn at random, so that a failure is worth shrinking."""
    is_thorough: bool = False
    """Whether the default run leaves it out."""
    has_fixed_pool: bool = False
    """Whether its pool stays as it is for a manager with `spare_pages`."""
    is_asked_for: bool = False
    """Whether the user has asked for it, as for a scenario or `--fuzz`. It then runs under
    `--quick` too, and in a run that tests a connector."""
    timeout_factor: int = 1
    """Its time-out is this many times the run's."""
    fit: "Callable[[Declaration], Case] | None" = None
    """Gives the form of the case that suits a backend's block sizes and capabilities."""
    sim: Callable[[Loop, Config, str], Sim] = Sim
    redeclare: Callable[[Subject], Subject] | None = None
    """Changes the subject, so that the case runs as if the adapter had declared something else."""
    conditions: str = ""
    """The conditions under which its story runs, for the line `conditions` of a finding."""

    def __str__(self) -> str:
        return self.id

    @property
    def needs(self) -> frozenset[Capability]:
        """All that a backend must declare before it can run this case."""
        return self.capabilities | self.config.needs()

    def lacking_traits(self, traits: Mapping[str, object]) -> list[str]:
        choices = {k: v if isinstance(v, tuple) else (v,) for k, v in self.traits.items()}
        return [f"{k}={values[0]}" for k, values in choices.items() if traits[k] not in values]

    @property
    def profile(self) -> str:
        """Of the profiles of its clauses and its capabilities, the last in the spec's order."""
        needs = self.needs
        reached = [CLAUSES[clause].profile for clause in self.clauses]
        reached += [
            profile for profile, members in CAPABILITIES_BY_PROFILE.items() if needs & members
        ]
        return max(reached, key=PROFILES.index, default="core")
