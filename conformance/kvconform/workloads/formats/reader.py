"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from math import inf
from typing import Annotated, ClassVar, NamedTuple, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from kvconform.driver.rules import blocks_for
from kvconform.workloads.rows import Row

T = TypeVar("T")

LONGEST_REQUEST = 2**24

Id = int | str
Length = Annotated[int, Field(ge=0, le=LONGEST_REQUEST)]
PromptLength = Annotated[int, Field(ge=1, le=LONGEST_REQUEST)]
Piece = tuple[Hashable, int]
"""The name of some content, and how many of its leading tokens a prompt has."""


class Turn(NamedTuple):
    """One request of a trace."""

    pieces: Sequence[Piece]
    length: int
    output: int
    conversation: str | None = None
    seconds: float = 0
    """Since the first request of its row."""
    extends: "Turn | None" = None
    """Its conversation's last turn, if that one's prompt comes before `pieces`."""
    reply: Hashable = None
    """The name of its output, if a later prompt may have that as a piece."""


class Options(NamedTuple):
    """How the user asks for a trace to be read. Each field is named as on the command line."""

    sessions: int = 1
    hash_block: int | None = None
    context_mode: str | None = None


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow")

    harmless: ClassVar[set[str]] = set()
    """Fields that cannot change the answer. Any other that is not declared gets a warning."""


class RequestFields(Fields):
    """A row that is one request. The second names are those that Dynamo also takes."""

    input_length: PromptLength = Field(
        validation_alias=AliasChoices("input_length", "input_tokens")
    )
    output_length: Length | None = Field(
        None, validation_alias=AliasChoices("output_length", "output_tokens")
    )
    timestamp: float | str | None = Field(
        None, validation_alias=AliasChoices("timestamp", "created_time"), union_mode="left_to_right"
    )


class BlockFields(RequestFields):
    hash_ids: list[Id] | None = None
    block_size: PromptLength | None = None


Request = TypeVar("Request", bound=RequestFields)


class Reader(ABC):
    """Turns rows into requests, for one pass over a trace."""

    def __init__(self, options: Options, warn: Callable[[Row, str], None]) -> None:
        self.options, self.warn = options, warn
        self._unnamed = count()
        self._time = -inf

    @abstractmethod
    def read(self, row: Row) -> list[Turn]: ...

    def new_name(self) -> Hashable:
        """For content that has no id, and so equals no other."""
        return (next(self._unnamed),)

    def choose(self, row: Row, field: str, in_row: T | None, as_option: T | None) -> T | None:
        if in_row and as_option and in_row != as_option:
            raise row.error(f"{field} is {in_row}, and the command line says {as_option}")
        return in_row or as_option

    def warn_of_unread(self, row: Row, fields: Fields) -> None:
        for name, value in (fields.model_extra or {}).items():
            if name not in fields.harmless and value not in (None, "", [], {}):
                self.warn(row, f"the field {name!r:.60} is ignored")

    def request(self, row: Row, model: type[Request]) -> Request:
        request = row.read_as(model)
        self.warn_of_unread(row, request)
        if isinstance(request.timestamp, str):
            self.warn(row, "timestamp is no number, and is ignored")
        elif request.timestamp is not None:
            if request.timestamp < self._time:
                self.warn(
                    row,
                    "timestamp goes back. Rows are replayed in the order given, and as one "
                    "recording: an id means the same in all of them",
                )
            self._time = request.timestamp
        return request

    def blocks(self, row: Row, request: BlockFields, usual: int) -> list[Piece]:
        """An id for every block. The last may stand for fewer tokens."""
        length, ids = request.input_length, request.hash_ids
        if not ids:
            self.warn(row, "without hash_ids, a row's tokens are taken to be new")
            return [(self.new_name(), length)]
        block = self.choose(row, "block_size", request.block_size, self.options.hash_block) or usual
        if len(ids) != (needed := blocks_for(length, block)):
            raise row.error(
                f"{length} tokens take {needed} hash_ids of {block}, not {len(ids)}. "
                "If an id stands for another number of tokens, pass --hash-block."
            )
        return [(name, min(block, length - index * block)) for index, name in enumerate(ids)]
