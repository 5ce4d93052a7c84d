"""The probe. The checks hold each probe to the bounds of a hit, and to the admission after it."""

from kvconform.cases.registry import BLOCKS, ON_OFF, WIDE_BLOCKS, case, reaches
from kvconform.cases.scopes import image
from kvconform.protocol import Capability, Scope
from kvconform.sim.premises import Premise
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

PROBE = [Capability.REUSE, Capability.PROBE]


@reaches("probe", "hit")
@case("PROBE-1", needs=PROBE, block=BLOCKS, policy=POLICIES, partial=ON_OFF)
def probe_predicts_admission(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    for length in sorted({1, sim.block, sim.block + 1, 2 * sim.block - 1, len(prompt)}):
        sim.visit(f"cut-at-{length}", prompt[:length])
        sim.visit(f"fork-at-{length}", prompt[:length] + sim.tokens(2))


@reaches("probe")
@case("PROBE-1", "REUSE-3", needs=PROBE, block=BLOCKS)
def probe_counts_every_token_it_is_given(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=2)).tokens
    matched = sim.probe(prompt)
    if sim.meets(Premise.NO_EVICTION, Premise.FULL_ATTENTION):
        sim.expect_equal("REUSE-3", "a probe of the prompt", matched, len(prompt))
    sim.expect_equal("REUSE-1", "a probe of no tokens", sim.probe([]), 0)


@reaches("probe", "hit after eviction")
@case("PROBE-1", needs=PROBE, block=BLOCKS, partial=ON_OFF, pages=10)
def probe_predicts_admission_after_eviction(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    for kept in (3, 1, 0):
        sim.leave_room_for(kept)
        sim.visit(f"visitor-{kept}", prompt)


@reaches("probe", "hit in a scope", "hit on media")
@case(
    "PROBE-1",
    "SCOPE-1",
    "MEDIA-1",
    needs=[*PROBE, Capability.LORA, Capability.SALT, Capability.MEDIA],
    block=[4, 32],
)
def probe_sees_scope_and_media(sim: Sim) -> None:
    prompt, cat = sim.tokens(1, blocks=3), [image(sim.block, 2, "cat")]
    # Text alone comes first, so that a lost scope is not blamed on the media.
    text = sim.serve("text", sim.tokens(1, blocks=2), scope=Scope(1, "a"))
    sim.visit("text-again", text.tokens, scope=text.scope)
    sim.serve("alice", prompt, scope=Scope(1, "a"), media=cat)
    for scope in (Scope(1, "a"), Scope(1, "b"), Scope(2, "a"), Scope()):
        for media in (cat, [image(sim.block, 2, "dog")], []):
            sim.visit("visitor", prompt, scope=scope, media=media)


@reaches("probe", "partial hit")
@case("PROBE-1", needs=[*PROBE, Capability.PARTIAL_REUSE], block=WIDE_BLOCKS, copy=False)
def probe_knows_which_blocks_can_be_taken_over(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(blocks=2))
    fork = alice.tokens[: sim.block + 2] + sim.tokens(2)
    sim.visit("while-busy", fork)
    sim.finish(alice)
    sim.visit("once-idle", fork)


@reaches("probe")
@case("PROBE-2", "PAGE-3", needs=PROBE, block=BLOCKS, pages=8)
def probe_holds_no_page(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    answers = {sim.probe(prompt) for _ in range(3)}
    sim.expect("PROBE-2", len(answers) == 1, "equal probes give different answers", found=answers)


@reaches("probe")
@case("PROBE-2", needs=PROBE, traits={"eviction": "lru"}, block=BLOCKS, pages=12)
def probe_does_not_renew_a_prefix(sim: Sim) -> None:
    older, newer = (sim.serve(name, sim.tokens(blocks=3)).tokens for name in ("older", "newer"))
    sim.probe(older)
    sim.take_all_but(3)
    kept = sim.probe(older), sim.probe(newer)
    sim.expect_equal("PROBE-2", "what is left of the older and the newer", kept, (0, len(newer)))
