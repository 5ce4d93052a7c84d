"""New weights, for the model or for one LoRA id."""

from kvconform.cases.registry import case, reaches
from kvconform.cases.transfers import occupy_all_idle_memory, start_load
from kvconform.ops.serving import UpdateWeights
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability, Scope
from kvconform.sim.sim import Sim

UPDATES = [Capability.WEIGHT_UPDATES]
SHAPES = ["llama", "gemma", "mamba-hybrid"]
_STALE = "KV-1", "KV-2", "REUSE-1", "SCOPE-1", "STORE-2", "CALL-2"


def update(sim: Sim, lora_id: int | None) -> None:
    """Update the weights. If the manager refuses, end every request and transfer, and try again."""
    if not sim.driver.settings.traits.updates_under_transfers:
        sim.end_transfers()
    if not (sim.do(UpdateWeights(lora_id)) or {})["updated"]:
        sim.abort_all()
        sim.end_transfers()
        sim.do(UpdateWeights(lora_id))


@reaches("new weights")
@case("WEIGHT-1", "WEIGHT-2", needs=UPDATES, shape=SHAPES, pages=12)
@case("WEIGHT-1", needs=[*UPDATES, Capability.LORA], lora_id=[1], pages=12)
@case("WEIGHT-1", needs=UPDATES, shape=SHAPES, host=[64], pages=12)
@case("WEIGHT-1", needs=[*UPDATES, Capability.LORA], lora_id=[None, 1], store=[True], pages=12)
def old_weights_leave_nothing_to_hit(sim: Sim, lora_id: int | None = None) -> None:
    prompt, scope = sim.tokens(1, blocks=3), Scope(lora_id)
    for turn in range(2):
        sim.serve(f"before-{turn}", prompt, scope=scope)
        if sim.config.has_tiers:
            sim.overwrite_idle_memory()
        update(sim, lora_id)
        with sim.blame("WEIGHT-1", *_STALE):
            sim.serve(f"after-{turn}", prompt, scope=scope)


@reaches("new weights")
@case(
    "WEIGHT-1",
    "PAGE-3",
    needs=UPDATES,
    shape=SHAPES,
    moment=["waiting", "in-prefill", "in-decode"],
    then=["runs", "ends"],
    pages=16,
)
def live_request_begins_again_with_new_weights(sim: Sim, moment: str, then: str) -> None:
    """A request that ends right after the update must not commit the KV of the old weights."""
    prompt = sim.serve("earlier", sim.tokens(1, blocks=2)).tokens + sim.tokens(blocks=2)
    alice = sim.admit("alice", prompt)
    if moment != "waiting":
        sim.advance(alice, count=sim.block if moment == "in-prefill" else None)
    if moment == "in-decode":
        sim.decode(alice, steps=sim.block)
    update(sim, None)
    with sim.blame("WEIGHT-1", *_STALE):
        if alice.name in sim.live and then == "runs":
            sim.advance(alice)
            sim.decode(alice)
        sim.abort_all()
        sim.serve("bob", alice.tokens + sim.tokens(1))


@reaches("new weights")
@case(
    "WEIGHT-1",
    "PAGE-3",
    needs=[*UPDATES, Capability.REUSE],
    traits={"updates_under_transfers": True},
    shape=SHAPES,
    transfer=["load", "save"],
    connector=True,
    pages=16,
)
def weights_change_under_a_transfer(sim: Sim, transfer: str) -> None:
    """The transfer goes on using its pages, but the KV that it loads or saves is outdated."""
    prompt = sim.tokens(2, blocks=3)
    if transfer == "load":
        start_load(sim, "alice", prompt, 2)
    else:
        sim.release("finished", sim.prefill("alice", prompt), save=True)
    update(sim, None)
    with sim.blame("WEIGHT-1", "CONN-7", *_STALE):
        if sim.driver.connector.is_busy_with("alice"):
            fillers = occupy_all_idle_memory(sim)
            sim.do(Transfer("alice", f"{transfer}-ends"))  # type: ignore[arg-type]
            sim.idle()
            sim.abort(*fillers)
        sim.advance(*sim.live.values())
        sim.serve("bob", prompt)


@reaches("new weights", "turn ends")
@case(
    "WEIGHT-1",
    needs=[*UPDATES, Capability.CONVERSATIONS],
    shape=SHAPES[1:],
    policy="per_conversation",
    pages=24,
)
def weights_change_during_a_turn(sim: Sim) -> None:
    """After the update, the records of earlier turns list pages that have left the cache."""
    prompt = sim.serve("turn-0", sim.tokens(1, blocks=3), conversation="chat").tokens
    turn = sim.admit("turn-1", prompt + sim.tokens(blocks=2), conversation="chat")
    sim.advance(turn, count=sim.block)
    update(sim, None)
    with sim.blame("WEIGHT-1", *_STALE):
        if turn.name in sim.live:
            sim.advance(turn)
            sim.finish(turn)
        for number in 2, 3:
            turn = sim.serve(f"turn-{number}", turn.tokens + sim.tokens(1), conversation="chat")
