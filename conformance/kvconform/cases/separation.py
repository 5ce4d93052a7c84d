"""Every field that separates caches, against every place where KV is kept, in both directions."""

from functools import partial
from typing import Any

from kvconform.cases.registry import case, reaches
from kvconform.cases.scopes import image
from kvconform.ops.steps import Reserve, Revert, Run
from kvconform.protocol import Capability, Reason, Scope
from kvconform.sim.sim import Sim

FIELDS = {
    "lora": Capability.LORA,
    "salt": Capability.SALT,
    "media": Capability.MEDIA,
    "media-position": Capability.MEDIA,
}
SHARED = {"shares_store": True}


def variants(sim: Sim, field: str) -> list[dict[str, Any]]:
    """`Admit` fields for requests that differ in `field` alone. The first request lacks it."""
    values: dict[str, list[dict[str, Any]]] = {
        "lora": [{"scope": Scope(lora_id)} for lora_id in (0, 1)],
        "salt": [{"scope": Scope(salt=salt)} for salt in ("tenant-a", "tenant-b")],
        "media": [{"media": [image(0, sim.block + 1, name)]} for name in ("cat", "dog")],
        "media-position": [{"media": [image(start, sim.block + 1, "cat")]} for start in (0, 1)],
    }
    return [{}, *values[field]]


@reaches("hit from a lower tier")
def lower_tier_keeps_caches_apart(sim: Sim, field: str) -> None:
    prompt = sim.tokens(1, blocks=3)
    for turn in ("first", "again"):
        for number, details in enumerate(variants(sim, field)):
            with sim.blame("TIER-2", "SCOPE-1", "MEDIA-1"):
                seq = sim.serve(f"{turn}-{number}", prompt, **details)
            sim.expect_hit("TIER-2", seq, 0 if turn == "first" else 3 * sim.block)
            sim.overwrite_idle_memory()


@reaches("hit through a store")
def store_keeps_caches_apart(sim: Sim, field: str) -> None:
    """Each request gets a new manager, so only the store can give it a hit."""
    prompt = sim.tokens(2 + 3 * sim.entry_tokens)
    for turn in ("first", "again"):
        for number, details in enumerate(variants(sim, field)):
            clause = "STORE-2" if turn == "first" else "STORE-1"
            with sim.sibling() as other, other.blame(clause, "KV-1"):
                other.serve(f"{turn}-{number}", prompt, **details)


for _field, _capability in FIELDS.items():
    _case = partial(case, needs=[Capability.REUSE, _capability], field=[_field], pages=6)
    if _field != "media-position":  # A manager may hit the token before the later item.
        _case("TIER-2", host=[96])(lower_tier_keeps_caches_apart)
        _case("TIER-2", disk=[96])(lower_tier_keeps_caches_apart)
    _case("STORE-1", "STORE-2", store=True, traits=SHARED)(store_keeps_caches_apart)


@reaches("hit through a store")
@case(
    "STORE-1",
    "STORE-2",
    "KV-1",
    shape=["llama", "gemma", "mamba-hybrid", "deepseek-v4"],
    block=[4, 32],
    store=True,
    traits=SHARED,
    pages=12,
)
@case(
    "STORE-1",
    needs=[Capability.RUN_AHEAD],
    shape=["llama", "gemma"],
    ahead=[True],
    store=True,
    traits=SHARED,
)
@case("STORE-1", "KV-1", local=[2, 4, 6], store=True, traits=SHARED)
def store_serves_only_its_own_model(sim: Sim, ahead: bool = False, local: int = 0) -> None:
    """With the next step reserved ahead, what is saved must still be the step that has run."""
    stem = sim.tokens(4 * sim.entry_tokens)
    alice = sim.admit("alice", stem)
    if ahead:
        sim.do(Reserve({alice.name: sim.block}))
        for _ in range(3):
            sim.do(Reserve({alice.name: sim.block}))
            sim.do(Run())
        sim.do(Run())
    sim.advance(alice)
    sim.finish(alice)
    prompt = stem + sim.tokens(2)
    with sim.sibling(model="fine-tuned") as other, other.blame("STORE-2", "KV-1"):
        sim.expect_hit("STORE-2", other.serve("other-model", prompt), 0)
    with sim.sibling() as same:
        if local:  # The load then begins after a local hit, which may end inside a block.
            same.serve("local", stem[:local] + sim.tokens(1))
        same.decode(same.prefill("same-model", prompt), steps=2)


@reaches("hit through a store")
@case("KV-1", shape=["gemma", "three-kinds"], chunk=["short", "long"], store=True, pages=12)
def store_is_read_at_every_boundary(sim: Sim) -> None:
    """Chunks end inside blocks and jump over boundaries. Whatever the store has saved for a
    boundary must be right."""
    prompt = sim.serve("alice", sim.tokens(1, blocks=5)).tokens
    for blocks in range(5, 0, -1):
        with sim.sibling() as other:
            other.serve(f"fork-{blocks}", prompt[: blocks * sim.block] + sim.tokens(1))


@reaches("hit through a store", "revert")
@case("REVERT-1", "KV-1", needs=[Capability.REVERT], shape=["llama", "gemma"], store=True, pages=12)
def store_gets_nothing_from_a_reverted_step(sim: Sim) -> None:
    alice = sim.admit("alice", sim.tokens(1, blocks=4))
    sim.advance(alice, count=sim.block)
    sim.do(Revert({alice.name: alice.remaining}))
    sim.abort(alice)
    sim.idle()
    with sim.sibling() as other, other.blame("REVERT-1", "KV-1"):
        other.serve("bob", alice.tokens)


@reaches("hit from a lower tier")
@case("TIER-2", "KV-1", needs=[Capability.REUSE], disk=48, pages=6)
def disk_folder_is_shared_with_another_model(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=3)).tokens
    sim.overwrite_idle_memory()
    with sim.sibling(model="fine-tuned") as other:
        with other.blame("TIER-2", "REUSE-1", "KV-1"):
            sim.expect_hit("TIER-2", other.serve("other-model", prompt), 0)
        other.overwrite_idle_memory()
        sim.expect_hit("TIER-2", sim.serve("alice-again", prompt), 3 * sim.block)


@reaches("hit through a store")
@case("REUSE-6", "KV-1", edge=[-1, 0], reason=["finished", "preempted"], store=True, pages=6)
def store_gets_no_token_that_was_only_sampled(sim: Sim, edge: int, reason: Reason) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=2))
    sim.sample(alice)
    sim.release(reason, alice)
    with sim.sibling() as other:
        other.serve("bob", alice.tokens + sim.tokens(blocks=1))
