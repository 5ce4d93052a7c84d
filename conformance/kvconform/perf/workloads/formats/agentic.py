"""kv-cache-tester's rows: each is a session, with its requests and its sub-agents."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from kvconform.driver.rules import blocks_for
from kvconform.perf.workloads.formats.reader import (
    IDS_END_EARLY,
    SEVERAL_MODELS,
    Fields,
    Id,
    Options,
    PromptLength,
    Reader,
    block_pieces,
)
from kvconform.perf.workloads.formats.subagents import Entry, timed_requests, walk
from kvconform.perf.workloads.prompts import Prompt
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn

_START = 0
"""Stands before a prompt's first block. No block has this token."""


class _Session(Fields):
    harmless: ClassVar = {"models", "totals"}
    id: Id
    block_size: PromptLength | None = None
    hash_id_scope: Literal["local", "global"] = "local"
    tool_tokens: int | None = None
    system_tokens: int | None = None
    requests: list[Entry]


class Agentic(Reader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._global_models: set[str] = set()

    def read(self, row: Row) -> None:
        session = self.fields(row, _Session)
        self.require_unique(row, "id", session.id)
        self._warn_of_what_is_not_replayed(row, session)
        name = f"session {session.id}"
        timed = timed_requests(row, session.requests, name, self.options.subagent_times)
        prompts = self._prompts(row, session, [request for request, _, _ in timed])
        for prompt, (request, conversation, seconds) in zip(prompts, timed, strict=True):
            chat = name if self.options.subagent_ids == "parent" else conversation
            turn = Turn(prompt, request.out, seconds, chat, name, is_subagent=conversation != name)
            self.turns.append(turn)

    def _prompts(self, row: Row, session: _Session, requests: Sequence[Entry]) -> list[Prompt]:
        """The prompt of each request.

        A partly filled last block may have no id. Its tokens are then taken from the next request
        that has a block after the same id.
        """
        block = self.choose(row, "block_size", session.block_size, self.options.hash_block) or 64
        vocabulary = self.vocabulary if session.hash_id_scope == "global" else self.new_vocabulary()
        successors = self.new_vocabulary()
        prompts = []
        for request in reversed(requests):
            length = self._length(row, session, request, block)
            tokens = [vocabulary[name] for name in request.hash_ids[: blocks_for(length, block)]]
            if len(tokens) < length // block:
                self.warn(row, IDS_END_EARLY)
                rest = self.new_token()
            else:
                rest = successors[tokens[-1] if tokens else _START]
            successors.update(zip([_START, *tokens], tokens, strict=False))
            pieces = block_pieces(tokens, block, length, rest=rest)
            prompts.append(self.empty_prompt.followed_by(pieces))
        return prompts[::-1]

    def _length(self, row: Row, session: _Session, request: Entry, block: int) -> int:
        """The prompt's length. As in AIPerf, its ids need not fit it if the block size is given."""
        length, ids = request.length, len(request.hash_ids)
        if length is None:
            raise row.error(f"a request of session {session.id} has no `in`")
        needed = blocks_for(length, block)
        is_stated = session.block_size or self.options.hash_block
        if ids and not is_stated and ids not in (length // block, needed):
            raise row.error(
                f"a request has {ids} hash_ids for {length} tokens, which does not suit blocks of "
                f"{block}. Pass --hash-block with the number of tokens that an id stands for."
            )
        if ids > needed:
            self.warn(row, "hash_ids go on past the end of a prompt, and the rest are ignored")
        return length

    def _warn_of_what_is_not_replayed(self, row: Row, session: _Session) -> None:
        is_local = session.hash_id_scope == "local"
        models = set() if is_local else self._global_models
        for entry in walk(session.requests):
            self.warn_of_unread(row, entry)
            if entry.model:
                models.add(entry.model)
        if len(models) > 1:
            self.warn(row, SEVERAL_MODELS)
        has_preamble = session.tool_tokens or session.system_tokens
        if self.turns and has_preamble and is_local:
            self.warn(row, "ids are local, so sessions share no tool_tokens or system_tokens")
