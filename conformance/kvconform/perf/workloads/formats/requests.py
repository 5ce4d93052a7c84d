"""What Mooncake, Bailian and RAGPulse share: a row is one request, with a timestamp."""

from math import inf, isfinite
from pathlib import Path

from pydantic import AliasChoices, Field

from kvconform.driver.rules import blocks_for
from kvconform.perf.workloads.formats.reader import (
    IDS_END_EARLY,
    Fields,
    Id,
    Length,
    Options,
    PromptLength,
    Reader,
    block_pieces,
)
from kvconform.perf.workloads.prompts import Pieces, pieces_of
from kvconform.perf.workloads.rows import Row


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


class RequestReader(Reader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._first_row: Row | None = None
        self._file: Path | None = None
        self._latest = -inf
        self._end_of_earlier_files = -inf

    def timestamp(self, row: Row, request: RequestFields) -> float | None:
        if isinstance(request.timestamp, str):
            self.warn(row, "timestamp is no number, and is ignored")
            return None
        if request.timestamp is not None and not isfinite(request.timestamp):
            raise row.error(f"timestamp is {request.timestamp}")
        return request.timestamp

    def arrival(self, row: Row, timestamp: float | None) -> float:
        """The time of a row that has a timestamp, or follows no other row of a session."""
        if self._first_row is None:
            self._first_row = row
            self.has_timestamps = timestamp is not None
        if self.has_timestamps != (timestamp is not None):
            raise row.error(
                f"only one of this row and {self._first_row.place} has a timestamp, so their order "
                "is not known. Only a later turn of a Mooncake session may leave it out."
            )
        if timestamp is None:
            return 0
        self._warn_of_overlapping_files(row, timestamp)
        return timestamp

    def blocks(self, row: Row, request: BlockFields, usual_block: int) -> Pieces:
        """The last id may stand for a partial block. Tokens past the last id equal no others."""
        length, ids = request.input_length, request.hash_ids
        if not ids:
            self.warn(row, "without hash_ids, a row's tokens are taken to be new")
            return pieces_of([self.new_token()], [length])
        stated = self.choose(row, "block_size", request.block_size, self.options.hash_block)
        block = stated or usual_block
        needed = blocks_for(length, block)
        mismatch = f"{length} tokens take {needed} hash_ids of {block}, not {len(ids)}."
        if len(ids) > needed:
            raise row.error(
                f"{mismatch} If an id stands for another number of tokens, pass --hash-block."
            )
        lacks_whole_blocks = len(ids) < length // block
        if lacks_whole_blocks and not stated:
            raise row.error(
                f"{mismatch} If an id stands for more tokens, pass --hash-block with that number. "
                f"If the ids name only the prompt's beginning, pass --hash-block={block}."
            )
        if lacks_whole_blocks:
            self.warn(row, IDS_END_EARLY)
        tokens = [self.vocabulary[name] for name in ids]
        return block_pieces(tokens, block, length, rest=self.new_token())

    def _warn_of_overlapping_files(self, row: Row, timestamp: float) -> None:
        if row.path != self._file:
            self._file = row.path
            self._end_of_earlier_files = self._latest
        if timestamp < self._end_of_earlier_files:
            self.warn(
                row,
                "it lies before the end of an earlier file. The files are merged by time, as one "
                "recording: an id means the same in all of them",
            )
        self._latest = max(self._latest, timestamp)
