"""LoRA ids, salts and media, in both directions: different never share, and equal do."""

from hashlib import sha256

from kvconform.cases.registry import BLOCKS, EDGES, ON_OFF, case, reaches
from kvconform.ops.steps import Append
from kvconform.protocol import Capability, Media, Scope
from kvconform.sim.premises import Premise
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

LORA, SALT, MEDIA = (
    [Capability.REUSE, c] for c in (Capability.LORA, Capability.SALT, Capability.MEDIA)
)
PLACEHOLDER = 151_655

_LONG = "tenant/" * 150
NEAR_SCOPES = {
    "lora": [Scope(lora_id) for lora_id in (None, 0, 1, 2, 257, 2**16 + 1, 2**32 + 1, 2**61)],
    "salt": [
        Scope(salt=salt)
        for salt in (
            None,
            "None",
            "0",
            "00",
            "a",
            "A",
            "a ",
            "ab",
            "ba",
            "\u00e9",
            "e\u0301",
            "\u00e8",
        )
    ],
    "long-salt": [
        Scope(salt=salt)
        for salt in (
            _LONG,
            _LONG + "a",
            _LONG + "b",
            "a" + _LONG,
            "b" + _LONG,
            *(_LONG + c + _LONG for c in "ab"),
        )
    ],
    "both": [
        Scope(*fields)
        for fields in (
            (7, "11"),
            (7, "12"),
            (8, "11"),
            (11, "7"),
            (71, "1"),
            (7, None),
            (None, "7"),
            (None, "11"),
        )
    ],
}


def image(start: int, length: int, name: str) -> Media:
    return Media(start, start + length, sha256(name.encode()).digest())


def _fresh(scope: Scope) -> Scope:
    """An equal scope made of other objects, for a backend that compares identities."""
    lora_id = None if scope.lora_id is None else int(str(scope.lora_id))
    return Scope(lora_id, scope.salt and scope.salt.encode().decode())


@reaches("hit in a scope", "near miss")
@case("SCOPE-1", "SCOPE-2", needs=LORA, scopes=["lora"], block=BLOCKS, partial=ON_OFF, pages=128)
@case(
    "SCOPE-1",
    "SCOPE-2",
    needs=SALT,
    scopes=["salt", "long-salt"],
    block=BLOCKS,
    partial=ON_OFF,
    pages=128,
)
@case(
    "SCOPE-1",
    "SCOPE-2",
    needs=LORA + SALT,
    scopes=["both"],
    block=[4, 32],
    policy=POLICIES,
    pages=128,
)
def near_scopes_share_only_when_equal(sim: Sim, scopes: str) -> None:
    prompt = sim.tokens(2, blocks=2)
    for index, scope in enumerate(NEAR_SCOPES[scopes]):
        first = sim.serve(f"first-{index}", prompt, scope=scope)
        if sim.meets(Premise.COMPUTED_ONCE):
            sim.expect_hit("SCOPE-1", first, 0)
    for index, scope in enumerate(NEAR_SCOPES[scopes]):
        sim.serve(f"again-{index}", prompt, scope=_fresh(scope))


@reaches("hit in a scope", "batch", "preemption")
@case("SCOPE-1", "KV-2", needs=LORA, scopes=["lora"], block=[1, 16], chunk=["short", "whole"])
@case("SCOPE-1", "KV-2", needs=SALT, scopes=["salt"], block=[1, 16], chunk=["short", "whole"])
def scopes_stay_apart_when_they_compute_together(sim: Sim, scopes: str) -> None:
    """Merging duplicates and committing generated tokens are further ways into the index."""
    prompt, reply = sim.tokens(-1, blocks=3), sim.tokens(3)
    seqs = [sim.admit(f"r{n}", prompt, scope=s) for n, s in enumerate(NEAR_SCOPES[scopes][:3])]
    sim.advance(*seqs)
    for token in reply:
        sim.do(Append({seq.name: token for seq in seqs}))
        sim.advance(*seqs)
    seqs[1] = sim.resume(sim.preempt(seqs[1]))
    sim.finish(*seqs)
    for seq in seqs:
        sim.serve(f"{seq}-again", seq.tokens + sim.tokens(1), scope=seq.scope)


@reaches("hit on media", "near miss")
@case("MEDIA-1", "MEDIA-2", needs=MEDIA, block=BLOCKS, edge=EDGES, blocks=[0, 2], partial=ON_OFF)
def images_behind_equal_placeholders(sim: Sim, edge: int, blocks: int) -> None:
    start, length = 2 * sim.block + edge, 1 + blocks * sim.block
    prompt = sim.tokens(start) + [PLACEHOLDER] * length + sim.tokens(1, blocks=2)
    cat = image(start, length, "cat")
    nearly = Media(cat.start, cat.stop, cat.digest[:-1] + bytes([cat.digest[-1] ^ 1]))
    for name, media in ("cat", [cat]), ("nearly", [nearly]), ("text", []), ("cat-again", [cat]):
        sim.serve(name, prompt, media=media)


@reaches("hit on media", "near miss")
@case("MEDIA-1", "MEDIA-2", needs=MEDIA, block=[4, 16, 128], gap=[0, 1], policy=POLICIES, pages=128)
def several_images_in_one_prompt(sim: Sim, gap: int) -> None:
    first, second = 1, 2 + gap * (sim.block + 1)
    prompt = sim.tokens(1) + [PLACEHOLDER] * (second + 2) + sim.tokens(1, blocks=2)
    layouts = {
        "cat-dog": [(first, "cat"), (second, "dog")],
        "cat-owl": [(first, "cat"), (second, "owl")],
        "dog-cat": [(first, "dog"), (second, "cat")],
        "cat-alone": [(first, "cat")],
        "dog-moved": [(first, "cat"), (second + 1, "dog")],
    }
    for name in (*layouts, "cat-dog"):
        sim.serve(name, prompt, media=[image(start, 1, what) for start, what in layouts[name]])


@reaches("hit on media", "decode into a new block")
@case("MEDIA-1", "KV-1", needs=MEDIA, block=[4, 16])
def image_in_the_block_that_decode_completes(sim: Sim) -> None:
    prompt = sim.tokens(sim.block - 1, blocks=1)
    alice = sim.prefill("alice", prompt, media=[image(sim.block + 1, 2, "cat")])
    sim.decode(alice, steps=2)
    sim.finish(alice)
    for name, media in (
        ("dog", [image(sim.block + 1, 2, "dog")]),
        ("text", []),
        ("cat", alice.media),
    ):
        sim.serve(name, alice.tokens + sim.tokens(1), media=media)


@reaches("hit on media", "eviction")
@case("MEDIA-2", needs=MEDIA, block=[4, 16], pages=8)
def stream_of_images_turns_the_cache_over(sim: Sim) -> None:
    """More images pass than the pool has slots, and the newest are shared as the first were."""
    prompt = [PLACEHOLDER] * 2 * sim.block + sim.tokens(1)
    for turn in range(sim.pool_blocks):
        media = [image(start, 1, f"{turn}-{start}") for start in range(2 * sim.block)]
        owner = sim.prefill(f"owner-{turn}", prompt, media=media)
        sim.serve(f"sharer-{turn}", prompt, media=media)
        sim.finish(owner)


@reaches("hit on media", "decode")
@case("MEDIA-1", "KV-1", needs=MEDIA, block=[4, 16], count=[2, 3])
def images_share_the_block_that_decode_completes(sim: Sim, count: int) -> None:
    """Later prompts leave out each image in turn, or replace it with another."""
    media = [image(sim.block + at, 1, f"cat-{at}") for at in range(count)]
    alice = sim.prefill("alice", sim.tokens(-1, blocks=2), media=media)
    sim.decode(alice, steps=2)
    sim.finish(alice)
    for at in range(count):
        for name, others in ("without", []), ("with-an-owl", [image(sim.block + at, 1, "owl")]):
            changed = [*media[:at], *others, *media[at + 1 :]]
            sim.serve(f"{name}-{at}", alice.tokens + sim.tokens(1), media=changed)
    sim.serve("same", alice.tokens + sim.tokens(1), media=media)
