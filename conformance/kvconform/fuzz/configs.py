"""Random configurations, within what an implementation has declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvconform.driver.config import Config
from kvconform.ops.stable_random import StableRandom
from kvconform.protocol import Capability, Declaration, Layer
from kvconform.sim.presets import POLICIES, SHAPES, SNAPSHOTS, take_config
from kvconform.spec import PROFILES

NEEDS: dict[str, list[Capability]] = {
    "core": [],
    "reuse": [Capability.REUSE],
    "policies": [Capability.REUSE, Capability.POLICIES],
    "hybrid": [Capability.WINDOW],
    "conversations": [Capability.POLICIES, Capability.CONVERSATIONS, Capability.WINDOW],
    "stats": [Capability.EVENTS, Capability.PROBE],
    "connector": [Capability.CONNECTOR],
    "tiers": [Capability.HOST_TIER],
}
"""The capabilities that each profile's walks need. They also use features of earlier profiles."""

ROOMY = 160
POOLS = (5, 7, 9, 13, ROOMY, ROOMY)
"""A pool is tight, so that it evicts and refuses, or roomy, so that it never does."""
_BLOCKS = (1, 2, 3, 4, 4, 4, 8, 16)
_ATTEMPTS = 64
_EXTRAS: list[dict[str, Any]] = [
    {"reuse": False, "connector": False},
    {"store": True, "connector": False},
    {"connector": True},
    {"rewind": 1, "policy": POLICIES[0]},
    {"max_drafts": 3},
    {"events": 2**16},
    {"host": 3},
]
"""`any_config` adds one of these to half of its configurations, whatever their profile."""


def any_config(random: StableRandom, declared: Declaration, pools: Sequence[int] = POOLS) -> Config:
    profiles = [name for name, needs in NEEDS.items() if set(needs) <= set(declared.capabilities)]
    blocks = _BLOCKS if declared.block_sizes is None else sorted(declared.block_sizes)[:3]
    profile, block = random.pick(profiles), random.pick(blocks)
    extra = random.pick(_EXTRAS) if random.chance(0.5) else {}
    return random_config(random, profile, block, declared, pools, extra)


def with_drafts(config: Config, declared: Declaration) -> Config:
    """The configuration with drafts turned on, or unchanged if the backend cannot take that."""
    drafting = replace(config, max_drafts=config.max_drafts or 3)
    is_valid = not (config.has_state and (config.connector or config.store))
    return drafting if is_valid and drafting.needs() <= set(declared.capabilities) else config


def random_config(
    random: StableRandom,
    profile: str,
    block: int,
    declared: Declaration,
    pools: Sequence[int] = POOLS,
    extra: Mapping[str, Any] | None = None,
) -> Config:
    """Draw configurations with ever fewer features, until the backend can take one."""
    for attempt in range(_ATTEMPTS + 1):
        arguments, layers = _draw(random, profile, block, pools, 1 - attempt / _ATTEMPTS)
        if extra and attempt < 4 and not ("max_drafts" in extra and "snapshots" in arguments):
            arguments |= extra
        if declared.connector:
            arguments |= {"store": True, "connector": False, "reuse": None}
            layers = layers if Layer() in layers else (*layers, Layer())
        config = take_config(arguments, layers)
        if config.needs() <= set(declared.capabilities):
            break
    return config


def _draw(
    random: StableRandom, profile: str, block: int, pools: Sequence[int], eagerness: float
) -> tuple[dict[str, Any], tuple[Layer, ...]]:
    def uses(feature: str, probability: float) -> bool:
        earlier = PROFILES.index(feature) < PROFILES.index(profile)
        return feature == profile or (earlier and random.chance(probability * eagerness))

    def perhaps(probability: float) -> bool:
        return random.chance(probability * eagerness)

    arguments: dict[str, Any] = {"block": block, "pages": random.pick(pools)}
    if uses("reuse", 1) and perhaps(0.4):
        arguments |= random.pick([{"partial": False}, {"partial": False}, {"copy": False}])
    if uses("policies", 0.5):
        arguments["policy"] = random.pick(POLICIES)
    if uses("conversations", 0.2):
        arguments |= {"policy": "per_conversation", "turns": 1 + random.below(3)}
    if uses("stats", 0.15):
        arguments["events"] = 2**16
    arguments["connector"] = uses("connector", 0.2)
    if uses("tiers", 0):
        arguments["host"] = random.pick([2, 6, ROOMY])
        disk = random.pick([3, ROOMY])
        arguments["disk"] = disk if perhaps(0.3) else 0
    layers = (
        _layers(random, block, eagerness)
        if profile == "conversations" or uses("hybrid", 0.6)
        else SHAPES["llama"](block)
    )
    if any(layer.kind == "recurrent" for layer in layers):
        arguments["snapshots"] = random.pick(list(SNAPSHOTS))
    elif profile in ("connector", "tiers") and perhaps(0.3):
        arguments["max_drafts"] = random.pick([1, 3, 2 * block + 1])
    return arguments, layers


def _layers(random: StableRandom, block: int, eagerness: float) -> tuple[Layer, ...]:
    def window(sinks: int = 0) -> Layer:
        size = random.pick([1, 2, 3]) * block + random.pick([-2, -1, 0, 1])
        return Layer("window", max(2, size), sinks)

    rare: list[Callable[[], Layer]] = [
        lambda: Layer("recurrent"),
        lambda: Layer("recurrent"),
        lambda: window(random.pick([1, block, block + 1])),
        lambda: Layer("compressed", ratio=random.pick([1, block]), keys_only=True),
    ]
    kinds: list[Callable[[], Layer]] = [window, Layer, *(rare if random.chance(eagerness) else ())]
    layers = [random.pick(kinds)() for _ in range(1 + random.below(3))]
    return tuple(layers) if any(layer != Layer() for layer in layers) else (*layers, window())
