"""The scenario file format. Its steps are the operations themselves."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Union

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, model_validator

from kvconform.driver.config import GIVEN_FIELDS, Config
from kvconform.jsonfiles import DIALECT
from kvconform.ops.base import Op
from kvconform.ops.fields import MAX_TOKENS, ClauseId, Count, Name, Part, Positive
from kvconform.ops.steps import Step
from kvconform.protocol import Layer
from kvconform.sim.loop import Failure

Document = dict[str, Any]
Ranks = Annotated[Literal[1, 2], Field(description="How many tensor-parallel ranks it has.")]

_CONFIG_FIELDS = (*GIVEN_FIELDS, "rank_bytes")


def _operations(kind: type[Op]) -> Iterator[type[Op]]:
    for subclass in kind.__subclasses__():
        if "op" in subclass.__annotations__:
            yield subclass
        else:
            yield from _operations(subclass)


AnyOp: Any = Annotated[Union[tuple(_operations(Op))], Field(discriminator="op")]  # noqa: UP007


def _check_layer(layer: Layer) -> Layer:
    if min(layer.window, layer.sinks) < 0 or layer.ratio < 1:
        raise ValueError("`window` and `sinks` must not be negative, and `ratio` must be 1 or more")
    if (layer.window > 0) != (layer.kind == "window"):
        raise ValueError("a window layer needs a `window` of 1 or more, and no other may have one")
    if (layer.sinks and not layer.window) or (layer.ratio > 1 and layer.kind != "compressed"):
        raise ValueError("`sinks` is for window layers, and `ratio` for compressed ones")
    if not 1 <= layer.heads <= 64 or layer.tokens_per_block < 0:
        raise ValueError(
            "`heads` must be from 1 to 64, and `tokens_per_block` must not be negative"
        )
    if not layer.is_cached and (layer.kind != "window" or layer.sinks):
        raise ValueError("`is_cached` may be false only for a window layer without sinks")
    if (layer.is_draft or layer.tokens_per_block) and layer.kind not in ("full", "window"):
        raise ValueError("`is_draft` and `tokens_per_block` are for full and window layers")
    if layer.scales and (layer.keys_only or layer.kind == "recurrent"):
        raise ValueError("`scales` is for layers with keys and values")
    return layer


class Open(Part):
    """A section of `llm_args`. Keys that the suite does not read go to the backend as they are."""

    model_config = ConfigDict(extra="allow")


class BlockReuseConfig(Open):
    policy: Literal["all_reusable", "per_request", "per_conversation"] = "all_reusable"
    max_num_turns: Positive = 1
    drop_extended_turns: bool = False
    enable_branch_snapshot: bool = False


class MambaStateConfig(Open):
    periodic_snapshot_interval: Count = 0
    additional_snapshot_offsets_from_start: list[Positive] = []
    additional_snapshot_offsets_from_end: list[Count] = []
    enable_branch_snapshot: bool = False


class KvCacheConfig(Open):
    tokens_per_block: Positive = 32
    max_tokens: Positive = 4096
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    event_buffer_max_size: Count = 0
    host_cache_size: Count | None = None
    disk_cache_size: Count | None = None
    disk_write_through: bool = False
    disk_keep_copy_after_restore: bool = False
    cold_tier_offload_min_priority: int | None = None
    secondary_offload_min_priority: int | None = None
    mamba_state_config: MambaStateConfig = MambaStateConfig()
    block_reuse_config: BlockReuseConfig = BlockReuseConfig()


class LlmArgs(Open):
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    max_seq_len: Annotated[int, Field(ge=1)] | None = None

    def value(self) -> dict[str, Any]:
        """What the file says, with the keys that every manager is given."""
        cache = self.kv_cache_config
        sizes = {"tokens_per_block": cache.tokens_per_block, "max_tokens": cache.max_tokens}
        return self.model_dump(exclude_unset=True) | {
            "max_seq_len": self.max_seq_len or 16 * cache.max_tokens,
            "kv_cache_config": cache.model_dump(exclude_unset=True) | sizes,
        }


class CaseReference(Part):
    """Run this case of the suite. The steps are then only a record of what it did."""

    id: Name
    seed: int = 0


class OtherManager(Part):
    """A further manager on the same folder. It is made at the first step that names it."""

    model: Name = "model"
    other_layout: bool = False
    ranks: Ranks = 1
    lora_prefix: str = ""
    kv_cache_config: KvCacheConfig = Field(
        default=KvCacheConfig(), description="The keys in which it differs from the first."
    )

    def config(self, first: Config) -> Config:
        changed = first.with_settings(**self.kv_cache_config.model_dump(exclude_unset=True))
        return replace(changed, **self.model_dump(exclude={"kv_cache_config"}))


class Scenario(Part):
    """A script of calls on KV-cache managers, with the answers that are expected."""

    model_config = ConfigDict(title="kvconform scenario")

    schema_uri: str | None = Field(default=None, alias="$schema")
    version: Literal[1]
    description: str = ""
    clauses: list[ClauseId] = Field(default=[], description="The clauses that it is about.")
    blame: dict[ClauseId, ClauseId] = Field(
        default={}, description="A violation of a key is reported under its value."
    )
    requires: list[str] = Field(
        default=[], description="Capabilities, and traits as NAME or NAME=VALUE."
    )
    llm_args: LlmArgs = LlmArgs()
    layers: list[Annotated[Layer, AfterValidator(_check_layer)]] = Field([Layer()], min_length=1)
    connector: bool = Field(default=False, description="Whether the suite's connector is attached.")
    store: bool = Field(default=False, description="Whether the backend's own store is attached.")
    max_drafts: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    other_layout: bool = False
    ranks: Ranks = 1
    store_blocks: Positive | None = None
    replicas: Literal[1, 2] = Field(
        default=1, description="How many ranks the suite's connector reports for."
    )
    transfer_timeout: Positive | None = Field(default=None, description="In seconds.")
    rank_bytes: tuple[Annotated[int, Field(ge=1, le=2**30)], ...] = Field(
        default=(), max_length=4, description="The bytes that each rank has for its pools."
    )
    managers: dict[Name, OtherManager] = {}
    lenient: bool = Field(
        default=False,
        description="Skip a step whose precondition is not met, as may happen to one that was "
        "logged on another manager.",
    )
    case: CaseReference | None = None
    steps: list[AnyOp]

    def config(self) -> Config:
        fields = {name: getattr(self, name) for name in _CONFIG_FIELDS}
        return Config(self.llm_args.value(), tuple(self.layers), **fields)

    @model_validator(mode="after")
    def _can_run(self) -> "Scenario":
        if not (self.steps or self.case):
            raise ValueError("`steps` needs at least one step")
        if strays := {step.manager for step in self.steps} - {"", *self.managers}:
            raise ValueError(f"`managers` does not list {min(strays)!r}")
        block = self.llm_args.kv_cache_config.tokens_per_block
        for layer in self.layers:
            if block % layer.ratio:
                raise ValueError(f"a ratio of {layer.ratio} does not divide a block of {block}")
            if block % (layer.tokens_per_block or block):
                raise ValueError(f"blocks of {layer.tokens_per_block} do not divide one of {block}")
        config = self.config()
        if config.has_uneven_groups and (config.connector or config.store or config.has_events):
            raise ValueError(
                "a layer with its own `tokens_per_block`, or that is not cached, rules out "
                "a connector, a store and events"
            )
        if all(not layer.is_cached for layer in self.layers):
            raise ValueError("some layer has to be cached")
        return self


def json_schema() -> Document:
    schema = Scenario.model_json_schema()
    for definition in schema["$defs"].values():
        if "op" in definition["properties"]:
            definition["required"] = sorted({"op", *definition.get("required", ())})
    return DIALECT | schema


_STEP, _LAYER = TypeAdapter(AnyOp), TypeAdapter(Layer)


def _non_default_fields(config: Config, *names: str) -> Document:
    usual = Config({}, ())
    return {name: vars(config)[name] for name in names if vars(config)[name] != vars(usual)[name]}


def _other_manager(config: Config, first: Config) -> Document:
    other = {
        "model": config.model,
        **_non_default_fields(config, "other_layout", "ranks", "lora_prefix"),
    }
    settings = config.llm_args["kv_cache_config"].items()
    if changed := {key: value for key, value in settings if value != first.setting(key)}:
        other["kv_cache_config"] = changed
    return other


def scenario_of(failure: Failure) -> Document:
    """The log of a failure, as the content of a scenario file."""
    config, *_ = failure.loop.configs.values()
    found_as, clause = failure.violation.found_as, failure.violation.finding.clause
    optional = {
        "blame": {found_as: clause} if found_as != clause else {},
        **_non_default_fields(config, *_CONFIG_FIELDS),
        "managers": {
            name: _other_manager(c, config) for name, c in failure.loop.configs.items() if name
        },
    }
    brief: Any = {"mode": "json", "exclude_defaults": True}
    return {
        "version": 1,
        "clauses": [clause],
        "lenient": True,
        "llm_args": config.llm_args,
        "layers": [{"kind": x.kind} | _LAYER.dump_python(x, **brief) for x in config.layers],
        **{name: value for name, value in optional.items() if value},
        "steps": [
            {"op": op.op} | _STEP.dump_python(op, **brief) for op in failure.loop.log or [Step({})]
        ],
    }


def by_reference(case_id: str, seed: int) -> Document:
    """A scenario that runs one of the suite's cases."""
    return {"version": 1, "case": {"id": case_id, "seed": seed}, "steps": []}
