"""Bailian's rows: whole prompts, each of which names the request that it follows."""

from typing import ClassVar

from kvconform.perf.workloads.formats.reader import Id, Options
from kvconform.perf.workloads.formats.requests import BlockFields, RequestReader
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn


class _Request(BlockFields):
    harmless: ClassVar = {"type", "turn"}
    chat_id: Id
    parent_chat_id: Id | None = None


class Bailian(RequestReader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._parents: list[tuple[str, str | None]] = []
        """For each turn, its chat and that chat's parent."""

    def read(self, row: Row) -> None:
        request = self.fields(row, _Request)
        self.require_unique(row, "chat_id", request.chat_id)
        is_root = request.parent_chat_id in (None, -1, "-1")
        parent = None if is_root else str(request.parent_chat_id)
        self._parents.append((str(request.chat_id), parent))
        prompt = self.empty_prompt.followed_by(self.blocks(row, request, 16))
        time = self.arrival(row, self.timestamp(row, request))
        self.turns.append(Turn(prompt, request.output_length or 0, time))

    def finish(self) -> list[Turn]:
        """Names each conversation. A parent comes first in time, though not always in the file."""
        roots: dict[str, str] = {}
        turns = []
        linked = zip(self.turns, self._parents, strict=True)
        for turn, (chat, parent) in sorted(linked, key=lambda pair: pair[0].time):
            # The recording may begin after the parent.
            roots[chat] = chat if parent is None else roots.get(parent, parent)
            turns.append(turn._replace(conversation=f"chat {roots[chat]}"))
        return turns
