"""What can be known of a trace without a manager."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from kvconform.driver.errors import NoVerdict
from kvconform.workloads.formats.reader import Piece, Turn


class Survey(NamedTuple):
    requests: int
    input_tokens: int
    output_tokens: int
    longest: int
    """The most tokens in one request, its output included."""
    ceiling: int
    """How many tokens a cache could reuse if it kept every token that was computed."""
    has_conversations: bool
    """Whether any request is a second turn."""


def survey(turns: Iterable[Turn], *, decode: bool) -> Survey:
    requests = inputs = outputs = longest = ceiling = 0
    has_conversations = False
    seen = _Prefixes()
    last_prompts: dict[str | None, int] = {}
    for turn in turns:
        requests, inputs, outputs = requests + 1, inputs + turn.length, outputs + turn.output
        longest = max(longest, turn.length + turn.output)
        has_conversations |= turn.conversation is not None and turn.conversation in last_prompts
        node, shared = seen.add(last_prompts[turn.conversation] if turn.extends else 0, turn.pieces)
        ceiling += min(shared + (turn.extends.length if turn.extends else 0), turn.length - 1)
        last_prompts[turn.conversation] = node
        if decode and turn.reply and turn.output:
            seen.add(node, [(turn.reply, turn.output - 1)])  # The last token is never computed.
    if not requests:
        raise NoVerdict("the trace has no requests")
    return Survey(requests, inputs, outputs, longest, ceiling, has_conversations)


class _Prefixes:
    """A trie of pieces. Two prompts go on together only after equal amounts of the same piece."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable, int], int] = {}
        self._most: dict[tuple[int, Hashable], int] = {}

    def add(self, node: int, pieces: Sequence[Piece]) -> tuple[int, int]:
        """Adds them after `node`. Gives their last node, and how many tokens were there before."""
        shared = 0
        for name, length in pieces:
            if (node, name, length) in self._nodes:
                shared += length
            else:
                most = self._most.get((node, name), 0)
                shared += min(most, length)
                self._most[node, name] = max(most, length)
                self._nodes[node, name, length] = len(self._nodes) + 1
            node = self._nodes[node, name, length]
        return node, shared
