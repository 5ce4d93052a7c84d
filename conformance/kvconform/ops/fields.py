"""The types of operations' fields, each with the form that it has in a scenario file."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import Annotated, Any, Literal

import pydantic
import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from kvconform import protocol
from kvconform.spec import CLAUSES

MAX_TOKENS = 2**21
"""The most tokens that one list, or one pool, may have."""

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Priority = Annotated[int, Field(ge=0, le=100)]
Name = Annotated[str, Field(min_length=1)]
ClauseId = Annotated[str, pydantic.GetPydanticSchema(lambda _, of: of(Literal[tuple(CLAUSES)]))]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def _stored_as(form: Any, load: Callable[[Any], object], dump: Callable[[Any], object]) -> Any:
    converted: Any = Annotated[form, AfterValidator(load), pydantic.PlainSerializer(dump)]
    return pydantic.GetPydanticSchema(lambda _, schema_of: schema_of(converted))


class _Ranges:
    """A scenario's list of tokens. It is expanded only when used, as ranges can be very long."""

    def __init__(self, items: list[int | tuple[int, int]]) -> None:
        self._ranges = [range(x, x + 1) if isinstance(x, int) else range(*x) for x in items]
        if any(piece.start > piece.stop for piece in self._ranges):
            raise ValueError("a range [start, stop] must not end before it starts")
        if sum(map(len, self._ranges)) > MAX_TOKENS:
            raise ValueError(f"a list may hold at most {MAX_TOKENS} tokens")

    def __iter__(self) -> Iterator[int]:
        return chain(*self._ranges)


def _compressed(tokens: Iterable[int]) -> list[object]:
    """Runs of three or more consecutive ids become ranges."""
    runs = groupby(enumerate(tokens), key=lambda item: item[1] - item[0])
    ids = ([token for _, token in run] for _, run in runs)
    return [item for run in ids for item in ([[run[0], run[-1] + 1]] if len(run) > 2 else run)]


Tokens = Annotated[
    Iterable[int],
    _stored_as(list[Token | tuple[Token, Annotated[Count, Field(le=2**31)]]], _Ranges, _compressed),
    Field(description="Token ids, and half-open ranges [start, stop] of them."),
]


class ScopeForm(Part):
    lora_id: Count | None = None
    salt: Name | int | None = None


class MediaForm(Part):
    start: Count
    stop: Positive
    digest: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{2})+$", description="In hexadecimal.")]

    def load(self) -> protocol.Media:
        if self.stop <= self.start:
            raise ValueError("stop must lie after start")
        return protocol.Media(self.start, self.stop, bytes.fromhex(self.digest))


Scope = Annotated[
    protocol.Scope,
    _stored_as(
        ScopeForm,
        lambda form: protocol.Scope(form.lora_id, None if form.salt is None else str(form.salt)),
        lambda scope: {name: value for name, value in vars(scope).items() if value is not None},
    ),
]
Media = Annotated[
    protocol.Media,
    _stored_as(MediaForm, MediaForm.load, lambda item: vars(item) | {"digest": item.digest.hex()}),
]


class RetentionRangeForm(Part):
    start: Count
    stop: Annotated[Positive | None, Field(description="Null for the reply.")]
    priority: Priority
    seconds: Positive | None = None

    def load(self) -> protocol.RetentionRange:
        if self.stop is not None and self.stop <= self.start:
            raise ValueError("stop must lie after start")
        return protocol.RetentionRange(self.start, self.stop, self.priority, self.seconds)


RetentionRange = Annotated[
    protocol.RetentionRange, _stored_as(RetentionRangeForm, RetentionRangeForm.load, vars)
]


class Bounds(Part):
    min: Count = 0
    max: Count | None = None

    @pydantic.model_validator(mode="after")
    def _is_ordered(self) -> "Bounds":
        if self.max is not None and self.max < self.min:
            raise ValueError("max is below min")
        return self


def expectation(*names: str) -> Any:
    """What an operation should measure under these names, and the clause that says so."""
    values: dict[str, Any] = dict.fromkeys(names, Count | Bounds | None)
    form = TypedDict(f"Expect_{names[0]}", values | {"clause": ClauseId | None}, total=False)  # type: ignore[misc]
    return _stored_as(form, dict, lambda expect: pydantic_core.to_jsonable_python(expect))
