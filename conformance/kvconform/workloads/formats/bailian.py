"""Bailian's rows: whole prompts, each of which names the request that it follows."""

from collections.abc import Callable
from typing import ClassVar

from kvconform.workloads.formats.reader import BlockFields, Id, Options, Reader, Turn
from kvconform.workloads.rows import Row


class _Request(BlockFields):
    harmless: ClassVar = {"type", "turn"}
    chat_id: Id
    parent_chat_id: Id | None = None


class Bailian(Reader):
    def __init__(self, options: Options, warn: Callable[[Row, str], None]) -> None:
        super().__init__(options, warn)
        self._roots: dict[str, str] = {}

    def read(self, row: Row) -> list[Turn]:
        request = self.request(row, _Request)
        root = chat = str(request.chat_id)
        if request.parent_chat_id not in (None, -1, "-1"):
            parent = str(request.parent_chat_id)
            root = self._roots.get(parent, parent)  # The recording may begin after the parent.
        self._roots[chat] = root
        pieces = self.blocks(row, request, 16)
        return [Turn(pieces, request.input_length, request.output_length or 0, f"chat {root}")]
