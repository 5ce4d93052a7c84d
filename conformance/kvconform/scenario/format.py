"""The scenario file format."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kvconform import protocol
from kvconform.spec import CLAUSES

MAX_TOKENS = 2**21
"""The most tokens that one list, or one pool, may have."""

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Name = Annotated[str, Field(min_length=1)]


def _pieces(tokens: list[int | tuple[int, int]]) -> Iterator[range]:
    return (range(item, item + 1) if isinstance(item, int) else range(*item) for item in tokens)


def _check_tokens(tokens: list[int | tuple[int, int]]) -> list[int | tuple[int, int]]:
    if any(piece.start > piece.stop for piece in _pieces(tokens)):
        raise ValueError("a range [start, stop] must not end before it starts")
    if sum(map(len, _pieces(tokens))) > MAX_TOKENS:
        raise ValueError(f"a list may hold at most {MAX_TOKENS} tokens")
    return tokens


def expand(tokens: list[int | tuple[int, int]]) -> list[int]:
    return [token for piece in _pieces(tokens) for token in piece]


Tokens = Annotated[
    list[Token | tuple[Token, Annotated[int, Field(ge=0, le=2**31)]]],
    AfterValidator(_check_tokens),
    Field(description="Token ids, and half-open ranges [start, stop] of them."),
]


def _check_clause(clause: str) -> str:
    if clause not in CLAUSES:
        raise ValueError(f"the spec has no clause {clause!r}")
    return clause


def _check_counter(name: str) -> str:
    if name not in (counters := vars(protocol.Stats())):
        raise ValueError(f"no such counter; there are {', '.join(counters)}")
    return name


ClauseId = Annotated[str, AfterValidator(_check_clause)]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Bounds(Part):
    min: Count = 0
    max: Count | None = None

    @model_validator(mode="after")
    def _is_ordered(self) -> "Bounds":
        if self.max is not None and self.max < self.min:
            raise ValueError("max is below min")
        return self


Expected = Count | Bounds | None


class Expect(Part):
    clause: ClauseId | None = Field(
        default=None, description="The clause that a wrong value breaks."
    )


class ExpectReused(Expect):
    reused: Expected = None


class ExpectMatched(Expect):
    matched: Expected = None


class ExpectBlocks(Expect):
    blocks: Expected = Field(
        default=None, description="The pages that it reads in its first group."
    )


class Scope(Part):
    lora_id: Count | None = None
    salt: Name | int | None = None

    def value(self) -> protocol.Scope:
        return protocol.Scope(self.lora_id, None if self.salt is None else str(self.salt))


class Media(Part):
    start: Count
    stop: Positive
    digest: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{2})+$", description="In hexadecimal.")]

    @model_validator(mode="after")
    def _is_ordered(self) -> "Media":
        if self.stop <= self.start:
            raise ValueError("stop must lie after start")
        return self

    def value(self) -> protocol.Media:
        return protocol.Media(self.start, self.stop, bytes.fromhex(self.digest))


class Lookup(Part):
    tokens: Tokens
    scope: Scope = Scope()
    media: list[Media] = []


class Admit(Lookup):
    op: Literal["admit"]
    request: Name
    conversation: Name | None = None
    prefill_only: bool = False
    external: Count = Field(default=0, description="How many leading tokens the connector has.")
    load: Literal["synchronous", "asynchronous", "failing"] = "synchronous"
    priority: Annotated[int, Field(ge=0, le=100)] = 35
    expect: ExpectReused = ExpectReused()


class Prefill(Part):
    op: Literal["prefill"]
    request: Name
    count: Positive | None = Field(default=None, description="By default, the rest of the prompt.")
    expect: ExpectBlocks = ExpectBlocks()


class Decode(Part):
    op: Literal["decode"]
    request: Name
    tokens: Tokens
    expect: ExpectBlocks = ExpectBlocks()


class Release(Part):
    op: Literal["finish", "abort", "preempt"]
    request: Name
    save: bool = Field(default=False, description="Whether the connector keeps its pages.")


class Event(Part):
    """A suspension, or a moment in one of the request's asynchronous transfers."""

    op: Literal["suspend", "load-writes", "load-ends", "load-fails", "save-reads", "save-ends"]
    request: Name


class Propose(Part):
    op: Literal["propose"]
    request: Name
    tokens: Tokens


class Accept(Part):
    op: Literal["accept"]
    request: Name
    count: Count


class Bare(Part):
    """`run` runs the oldest reserved step. `reset` empties the cache."""

    op: Literal["run", "reset"]


class Probe(Lookup):
    op: Literal["probe"]
    expect: ExpectMatched = ExpectMatched()


class Append(Part):
    op: Literal["append"]
    sampled: Annotated[dict[Name, Token], Field(min_length=1)]


class Batch(Part):
    """One step of any requests. `revert` gives it back, and `reserve` leaves it for a `run`."""

    op: Literal["step", "revert", "reserve"]
    wanted: dict[Name, Positive]


class Close(Part):
    op: Literal["close"]
    conversation: Name


class Counts(Part):
    """The statistics since the last such step. A counter that is not named must be 0."""

    op: Literal["stats"]
    expect: dict[Annotated[str, AfterValidator(_check_counter)], Count | Bounds]


Step = Annotated[
    Admit
    | Prefill
    | Decode
    | Release
    | Probe
    | Append
    | Batch
    | Close
    | Counts
    | Event
    | Propose
    | Accept
    | Bare,
    Field(discriminator="op"),
]


class Layer(Part):
    keys_only: bool = False

    def value(self) -> protocol.Layer:
        return protocol.Layer(**self.model_dump())


class Plain(Layer):
    kind: Literal["full", "recurrent"]


class Window(Layer):
    kind: Literal["window"]
    window: Annotated[int, Field(ge=2)]
    sinks: Count = 0


class Compressed(Layer):
    kind: Literal["compressed"]
    ratio: Positive


AnyLayer = Annotated[Plain | Window | Compressed, Field(discriminator="kind")]


class Open(Part):
    """A section of `llm_args`. Keys that the suite does not read go to the backend as they are."""

    model_config = ConfigDict(extra="allow")


class BlockReuseConfig(Open):
    policy: Literal["all_reusable", "per_request", "per_conversation"] = "all_reusable"
    max_num_turns: Positive = 1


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
    id: Name
    seed: int = 0


class Scenario(Part):
    """A script of calls on one KV-cache manager, with the answers that are expected."""

    model_config = ConfigDict(title="kvconform scenario")

    schema_uri: str | None = Field(default=None, alias="$schema")
    version: Literal[1]
    description: str = ""
    clauses: list[ClauseId] = Field(default=[], description="The clauses that it is about.")
    requires: list[str] = Field(
        default=[], description="Capabilities, and traits as NAME or NAME=VALUE."
    )
    llm_args: LlmArgs = LlmArgs()
    layers: Annotated[list[AnyLayer], Field(min_length=1)] = [Plain(kind="full")]
    connector: bool = Field(default=False, description="Whether the suite's connector is attached.")
    max_drafts: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    lenient: bool = Field(
        default=False,
        description="Skip a step that is not lawful when its turn comes, as one that was recorded "
        "on another manager may not be.",
    )
    case: CaseReference | None = Field(
        default=None,
        description="Run this case of the suite. The steps are then only a record of what it did.",
    )
    steps: list[Step]

    @model_validator(mode="after")
    def _has_something_to_run(self) -> "Scenario":
        if not (self.steps or self.case):
            raise ValueError("`steps` needs at least one step")
        return self

    @model_validator(mode="after")
    def _ratios_divide_the_block(self) -> "Scenario":
        block = self.llm_args.kv_cache_config.tokens_per_block
        for layer in self.layers:
            if isinstance(layer, Compressed) and block % layer.ratio:
                raise ValueError(f"a ratio of {layer.ratio} does not divide a block of {block}")
        return self
