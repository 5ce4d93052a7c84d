"""Every part of a key counts in whole, and a recycled page keeps nothing of its last key."""

from collections.abc import Callable
from typing import Any

from kvconform.cases.registry import ON_OFF, REUSE, case, reaches
from kvconform.cases.scopes import LORA, MEDIA, PLACEHOLDER, SALT, image
from kvconform.protocol import Media, Scope
from kvconform.sim.sim import Sim

Details = dict[str, Any]


def _changed(data: bytes, index: int) -> bytes:
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def _tokens(sim: Sim, prompt: list[int]) -> list[Details]:
    """The prompt, and copies in which one bit of one token is flipped.

    The bits lie in different bytes, and the tokens at the start, middle and end of a block.
    """
    places = sim.block, sim.block + sim.block // 2, 2 * sim.block - 1, sim.block
    highest = sim.driver.settings.traits.token_limit.bit_length() - 2
    changes = zip(places, (0, 12, min(20, highest), highest), strict=True)
    changed = [[*prompt[:at], prompt[at] ^ 2**bit, *prompt[at + 1 :]] for at, bit in changes]
    return [{"tokens": tokens} for tokens in (prompt, *changed)]


def _salts(sim: Sim, prompt: list[int]) -> list[Details]:
    salt = b"0123456789" * 30
    salts = [salt, *(_changed(salt, index) for index in (0, 150, 299)), salt[:-1]]
    return [{"scope": Scope(salt=text.decode())} for text in salts]


def _lora_ids(sim: Sim, prompt: list[int]) -> list[Details]:
    lora_id = 2**40 + 2**20 + 2
    return [{"scope": Scope(lora_id ^ bit)} for bit in (0, 1, 2**12, 2**28, 2**36, 2**60)]


def _digests(sim: Sim, prompt: list[int]) -> list[Details]:
    cat = image(sim.block, sim.block + 1, "cat")
    digests = [cat.digest, *(_changed(cat.digest, index) for index in (0, 9, 16, 31))]
    digests += [cat.digest[::-1], cat.digest + b"\0"]  # Equal under a sum or a XOR; padded.
    return [{"media": [Media(cat.start, cat.stop, digest)]} for digest in digests]


def _spans(sim: Sim, prompt: list[int]) -> list[Details]:
    """Two items of different lengths in one run of placeholders, in each order, and apart."""
    first, long = sim.block, max(2, sim.block)
    starts = (first, first + 1), (first + long, first), (first, first + 2), (first + 1, first + 2)
    pairs = [[image(cat, 1, "cat"), image(dog, long, "dog")] for cat, dog in starts]
    fitting = [pair for pair in pairs if max(item.stop for item in pair) <= 2 * sim.block + 2]
    return [{"media": sorted(pair, key=lambda item: item.start)} for pair in fitting]


def _positions(sim: Sim, prompt: list[int]) -> list[Details]:
    starts = dict.fromkeys((0, 1, sim.block // 2, sim.block - 1, sim.block))
    return [{"media": [image(sim.block + start, 2, "cat")]} for start in starts]


_PARTS: dict[str, Callable[[Sim, list[int]], list[Details]]] = {
    "token": _tokens,
    "salt": _salts,
    "lora": _lora_ids,
    "digest": _digests,
    "span": _spans,
    "position": _positions,
}


@reaches("hit", "near miss")
@case("REUSE-1", "KV-1", needs=REUSE, part=["token"], block=[1, 4, 16])
@case("SCOPE-1", "SCOPE-2", needs=SALT, part=["salt"], block=[1, 4, 16])
@case("SCOPE-1", "SCOPE-2", needs=LORA, part=["lora"], block=[1, 4, 16])
@case("MEDIA-1", "MEDIA-2", needs=MEDIA, part=["digest"], block=[1, 4, 16])
@case("MEDIA-1", "MEDIA-2", needs=MEDIA, part=["span"], block=[1, 4, 16])
@case("MEDIA-1", "MEDIA-2", needs=MEDIA, part=["position"], block=[1, 4, 16])
def keys_that_differ_in_one_place(sim: Sim, part: str) -> None:
    prompt = sim.tokens(blocks=1) + [PLACEHOLDER] * (sim.block + 2) + sim.tokens(1, blocks=1)
    variants = [{"tokens": prompt} | details for details in _PARTS[part](sim, prompt)]
    for number, details in enumerate([*variants, variants[0]]):
        sim.serve(f"r{number}", **details)


@reaches("eviction", "hit after eviction")
@case("KV-1", "REUSE-1", needs=REUSE, block=[1, 4, 16], first=[2, 3], pages=[5, 7])
def recycled_page_gets_equal_tokens_after_another_prefix(sim: Sim, first: int) -> None:
    """The later blocks of all prompts are equal. So an index entry that outlives its page passes
    any check that compares only the block's tokens."""
    heads, token = sim.tokens(3), sim.tokens(1)
    longest = min(6, sim.pool_blocks - 1)
    turns = [(0, first), (1, longest), (0, first), (2, longest - 1)] * 2
    for turn, (head, blocks) in enumerate(turns):
        sim.serve(f"r{turn}", [heads[head], *token * (blocks * sim.block - 1 + turn // 4)])


@reaches("duplicates", "miss")
@case("REUSE-1", "KV-1", needs=REUSE, edge=[1, 3], ended=ON_OFF, together=ON_OFF)
def prompt_begins_with_the_tokens_of_a_later_block(
    sim: Sim, edge: int, ended: bool, together: bool
) -> None:
    """A block that has lost its parent looks like a first one. That is likeliest where two
    requests have computed the parent at once, and one has given up its copy."""
    stem = sim.tokens(blocks=2)
    twins = [sim.admit(name, stem + sim.tokens(edge)) for name in ("alice", "bob")]
    if not together:
        sim.advance(twins[1], count=1)
    sim.advance(*twins)
    for _ in range(2):
        sim.decode(*twins, steps=sim.block // 2 + 1)
        later = [seq.tokens[block * sim.block :] for seq in twins for block in (1, 2)]
        if not ended:
            for tokens in later:
                sim.serve("newcomer", tokens + sim.tokens(2))
    sim.finish(*twins)
    for tokens in later:
        sim.serve("newcomer", tokens + sim.tokens(2))
