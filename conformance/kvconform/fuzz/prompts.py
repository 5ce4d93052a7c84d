"""Prompts aimed at what is cached: earlier ones extended, cut, crossed and minimally changed."""

from collections.abc import Sequence
from hashlib import sha256

from kvconform.engine.sequence import Prompt, Seq
from kvconform.engine.sim import Sim
from kvconform.fuzz.dice import Dice
from kvconform.protocol import Capability, Media, Scope

ALPHABET = (0, 1, 2, 2**16 + 1)
"""So few that independent prompts and replies often coincide."""
_PLACEHOLDER = ALPHABET[1]
"""A model never sees the ids under media, so a manager need not tell different ones apart."""
_LONGEST_BLOCKS = 9
_MEDIA = [(length, sha256(bytes([length, n])).digest()) for length in (1, 3) for n in range(2)]


class Prompts:
    def __init__(self, sim: Sim) -> None:
        self._sim, self._block = sim, sim.block
        declared = sim.capabilities
        lora_ids = (None, 0, 1) if Capability.LORA in declared else (None,)
        salts = (None, "0", "1") if Capability.SALT in declared else (None,)
        self._scopes = [Scope(lora_id, salt) for lora_id in lora_ids for salt in salts]

    def tokens(self, dice: Dice, count: int) -> list[int]:
        """One letter and then a run of another, so that wide blocks coincide as often."""
        return [dice.pick(ALPHABET), *[dice.pick(ALPHABET)] * (count - 1)][:count]

    def draw(self, dice: Dice, parent: Seq | None = None) -> Prompt:
        """With `parent`, usually its next turn."""
        earlier = self._sim.admitted[-8:]
        if not earlier or dice.chance(0.08):
            return Prompt(self.tokens(dice, self._length(dice, 4)))
        way = "extend" if parent and dice.chance(0.7) else dice.pick(_WAYS)
        parent = parent or dice.pick(earlier)
        tokens = self._derive(dice, way, parent.tokens, dice.pick(earlier).tokens)
        # A pool one page short of the prompt is as interesting as one that just holds it.
        tokens = tokens[: min(_LONGEST_BLOCKS, self._sim.pool_blocks + 1) * self._block]
        scope = dice.pick(self._scopes) if dice.chance(0.08) else parent.scope
        media = self._media(dice, parent.media, len(tokens))
        for item in media:
            tokens[item.start : item.stop] = [_PLACEHOLDER] * (item.stop - item.start)
        return Prompt(tokens, scope, media)

    def _length(self, dice: Dice, blocks: int) -> int:
        return max(1, dice.below(blocks + 1) * self._block + dice.pick([-1, 0, 0, 1, 2]))

    def _derive(self, dice: Dice, way: str, tokens: list[int], other: list[int]) -> list[int]:
        cut = self._length(dice, len(tokens) // self._block)
        match way:
            case "repeat":
                return list(tokens)
            case "extend":
                return tokens + self.tokens(dice, self._length(dice, 2))
            case "cut":
                return tokens[:cut]
            case "fork":
                return tokens[:cut] + self.tokens(dice, self._length(dice, 2))
            case "cross":
                return tokens[:cut] + other[cut:]
        return [*tokens[: cut - 1], dice.pick(ALPHABET), *tokens[cut:]]

    def _media(self, dice: Dice, inherited: Sequence[Media], length: int) -> list[Media]:
        if Capability.MEDIA in self._sim.capabilities and dice.chance(0.06):
            size, digest = dice.pick(_MEDIA)
            start = inherited[0].start if inherited else dice.below(length)
            inherited = [Media(start, start + size, digest)]
        return [item for item in inherited if item.stop <= length]


_WAYS = ("repeat", "extend", "extend", "cut", "fork", "fork", "cross", "change")
