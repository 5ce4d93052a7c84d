"""Prompts aimed at what is cached: earlier ones extended, cut, crossed and minimally changed."""

from collections.abc import Sequence
from hashlib import sha256

from kvconform.driver.state import Prompt, Seq, State
from kvconform.ops.stable_random import StableRandom
from kvconform.protocol import Capability, Media, Scope

ALPHABET = (0, 1, 2, 2**16 + 1)
"""The token ids of walks. They are so few that independent prompts and replies often coincide."""
_PLACEHOLDER = ALPHABET[1]
"""The one id under all media. A model never sees it, so a manager need not tell two apart."""
_LONGEST_BLOCKS = 9
_WAYS = ("repeat", "extend", "extend", "cut", "fork", "fork", "cross", "change")
_MEDIA = [(length, sha256(bytes([length, n])).digest()) for length in (1, 3) for n in range(2)]


class Prompts:
    def __init__(self, state: State, random: StableRandom) -> None:
        self._state, self._random, self._block = state, random, state.block
        declared = state.capabilities
        lora_ids = (None, 0, 1) if Capability.LORA in declared else (None,)
        salts = (None, "0", "1") if Capability.SALT in declared else (None,)
        self._scopes = [Scope(lora_id, salt) for lora_id in lora_ids for salt in salts]

    def tokens(self, count: int) -> list[int]:
        """One id and then a run of another, so that long blocks coincide as often as short ones."""
        return [self._random.pick(ALPHABET), *[self._random.pick(ALPHABET)] * (count - 1)][:count]

    def draw(self, parent: Seq | None = None) -> Prompt:
        """A random prompt. With `parent`, it is usually that request's next turn."""
        earlier = self._state.admitted[-8:]
        if not earlier or self._random.chance(0.08):
            return Prompt(self.tokens(self._length(4)), Scope())
        way = "extend" if parent and self._random.chance(0.7) else self._random.pick(_WAYS)
        parent = parent or self._random.pick(earlier)
        tokens = self._derive(way, parent.tokens, self._random.pick(earlier).tokens)
        # A pool one page short of the prompt is as interesting as one that just holds it.
        tokens = tokens[: min(_LONGEST_BLOCKS, self._state.pool_blocks + 1) * self._block]
        scope = self._random.pick(self._scopes) if self._random.chance(0.08) else parent.scope
        media = self._media(parent.media, len(tokens))
        for item in media:
            tokens[item.start : item.stop] = [_PLACEHOLDER] * (item.stop - item.start)
        return Prompt(tokens, scope, media)

    def _length(self, blocks: int) -> int:
        boundary = self._random.below(blocks + 1) * self._block
        return max(1, boundary + self._random.pick([-1, 0, 0, 1, 2]))

    def _derive(self, way: str, tokens: list[int], other: list[int]) -> list[int]:
        cut = self._length(len(tokens) // self._block)
        match way:
            case "repeat":
                return list(tokens)
            case "extend":
                return tokens + self.tokens(self._length(2))
            case "cut":
                return tokens[:cut]
            case "fork":
                return tokens[:cut] + self.tokens(self._length(2))
            case "cross":
                return tokens[:cut] + other[cut:]
        return [*tokens[: cut - 1], self._random.pick(ALPHABET), *tokens[cut:]]

    def _media(self, inherited: Sequence[Media], length: int) -> list[Media]:
        if Capability.MEDIA in self._state.capabilities and self._random.chance(0.06):
            size, digest = self._random.pick(_MEDIA)
            start = inherited[0].start if inherited else self._random.below(length)
            inherited = [Media(start, start + size, digest)]
        return [item for item in inherited if item.stop <= length]
