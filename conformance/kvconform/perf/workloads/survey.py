"""What can be known of a trace without a manager."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvconform.perf.workloads.prompts import Prompt
from kvconform.perf.workloads.schedule import Turn


class Survey(NamedTuple):
    requests: int
    input_tokens: int
    output_tokens: int
    longest: int
    """The most tokens in one request, its output included."""
    ceiling: int
    """How many tokens a cache could reuse if it kept every token that was computed."""
    distinct_tokens: int
    """How many tokens that cache would compute, and so hold in the end."""
    has_conversations: bool
    """Whether any request is a second turn."""


def survey_of(turns: Sequence[Turn], *, decode: bool) -> Survey:
    cache = _UnboundedCache()
    ceiling = 0
    for turn in turns:
        hit = cache.add(turn.prompt)
        ceiling += min(hit, turn.prompt.length - 1)
        if decode and turn.output:
            # The last token that is sampled is never computed.
            cache.add_piece(turn.prompt, turn.reply, turn.output - 1)
    inputs = sum(turn.prompt.length for turn in turns)
    outputs = sum(turn.output for turn in turns)
    turn_counts = Counter(turn.conversation for turn in turns if turn.conversation)
    return Survey(
        requests=len(turns),
        input_tokens=inputs,
        output_tokens=outputs,
        longest=max(turn.prompt.length + turn.output for turn in turns),
        ceiling=ceiling,
        distinct_tokens=inputs - ceiling + (outputs if decode else 0),
        has_conversations=any(count > 1 for count in turn_counts.values()),
    )


class _UnboundedCache:
    """The hits of a cache that keeps every token.

    If two prompts have pieces of the same token but of different lengths, their common prefix ends
    with the shorter piece.
    """

    def __init__(self) -> None:
        self._prompts: set[Prompt] = set()
        self._longest_piece: dict[tuple[Prompt, int], int] = {}
        """The length of the longest piece so far, by the prompt that it follows and its token."""

    def add(self, prompt: Prompt) -> int:
        """Returns how many of its leading tokens were there before."""
        hit = prompt.length
        while prompt.parent and prompt not in self._prompts:
            self._prompts.add(prompt)
            hit = prompt.parent.length + self.add_piece(prompt.parent, *prompt.first_piece())
            prompt = prompt.parent
        return hit

    def add_piece(self, after: Prompt, token: int, length: int) -> int:
        """Returns how many of its tokens were there before."""
        longest = self._longest_piece.get((after, token), 0)
        self._longest_piece[after, token] = max(longest, length)
        return min(longest, length)
