"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Annotated, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kvconform.perf.workloads.prompts import Pieces, Prompt, pieces_of
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn

T = TypeVar("T")

LONGEST_REQUEST = 2**24
IDS_END_EARLY = "hash_ids end a block or more before the prompt does, and the rest is taken as new"
SEVERAL_MODELS = "requests differ in model, but are replayed on one cache"
_MOST_WARNINGS = 20

Id = int | str
Length = Annotated[int, Field(ge=0, le=LONGEST_REQUEST)]
PromptLength = Annotated[int, Field(ge=1, le=LONGEST_REQUEST)]
Time = Annotated[float, Field(allow_inf_nan=False)]
Vocabulary = dict[Hashable, int]
"""The token that stands for each name of some content. A new name gets a new token."""


class Options(NamedTuple):
    """How the user asks for a trace to be read. Each field is named as on the command line."""

    sessions: int | None = None
    hash_block: int | None = None
    context_mode: str | None = None
    subagent_times: str | None = None
    subagent_ids: str | None = None


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow")

    harmless: ClassVar[set[str]] = set()
    """Fields that cannot change the answer. Any other that is not declared gets a warning."""


Model = TypeVar("Model", bound=Fields)


class Reader(ABC):
    """Collects the requests of one trace, row by row."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.turns: list[Turn] = []
        self.has_timestamps = False
        """Whether the times of all turns are on one clock."""
        self.warnings: dict[str, str] = {}
        """Each problem, with the first place that has it."""
        self.empty_prompt = Prompt()
        self.new_token = count(1).__next__
        """For content that equals no other."""
        self.vocabulary = self.new_vocabulary()
        self._places_of_ids: dict[str, str] = {}

    @abstractmethod
    def read(self, row: Row) -> None: ...

    def finish(self) -> list[Turn]:
        return self.turns

    def new_vocabulary(self) -> Vocabulary:
        return defaultdict(self.new_token)

    def warn(self, row: Row, problem: str) -> None:
        if len(self.warnings) >= _MOST_WARNINGS and problem not in self.warnings:
            problem = "further warnings are left out"
        self.warnings.setdefault(problem, row.place)

    def warn_of_unread(self, row: Row, fields: Fields) -> None:
        for name, value in (fields.model_extra or {}).items():
            if name not in fields.harmless and value not in (None, "", [], {}):
                self.warn(row, f"the field {name!r:.60} is ignored")

    def fields(self, row: Row, model: type[Model]) -> Model:
        fields = row.read_as(model)
        self.warn_of_unread(row, fields)
        return fields

    def choose(self, row: Row, field: str, in_row: T | None, as_option: T | None) -> T | None:
        if in_row and as_option and in_row != as_option:
            raise row.error(f"{field} is {in_row}, and the command line says {as_option}")
        return in_row or as_option

    def require_unique(self, row: Row, field: str, value: Id) -> None:
        earlier = self._places_of_ids.get(str(value))
        if earlier:
            raise row.error(
                f"{field} {value!r:.80} was read before, at {earlier}, and would be replayed "
                "twice. Name each file once, and replay unrelated recordings apart."
            )
        self._places_of_ids[str(value)] = row.place


def block_pieces(tokens: Sequence[int], block: int, length: int, *, rest: int) -> Pieces:
    """A prompt of `length` with a token for each block. `rest` fills what the blocks leave."""
    lengths = [block] * len(tokens)
    left = length - block * len(tokens)
    if left < 0:
        lengths[-1] += left
    return pieces_of([*tokens, rest], [*lengths, max(left, 0)])
