"""`per_conversation`: which turns stay reusable, and which must be gone.

The checks judge every hit, so most scripts only have to look up each turn.
"""

from functools import partial
from itertools import combinations
from typing import Any

from kvconform.cases.registry import EDGES, ON_OFF, case, reaches
from kvconform.driver.state import Seq
from kvconform.ops.cache import CloseConversation
from kvconform.ops.steps import Reserve, Run
from kvconform.protocol import Capability, Reason, Scope
from kvconform.sim.premises import Premise
from kvconform.sim.sim import Sim

NEEDS = [Capability.REUSE, Capability.POLICIES, Capability.CONVERSATIONS]
SHAPES = ["gemma", "mamba-hybrid"]
_SALT_AND_RUN_AHEAD = [Capability.SALT, Capability.RUN_AHEAD]
turn_case = partial(case, needs=NEEDS, policy="per_conversation", pages=64)


def look_at(sim: Sim, *turns: Seq) -> None:
    """Look up a continuation of each turn's prompt, so that the checks judge its hit."""
    for turn in turns:
        sim.visit(f"after-{turn}", turn.tokens[: turn.prompt_length] + sim.tokens(1))


def take_turn(sim: Sim, name: str, before: Seq | None, edge: int = 0, chat: str = "chat") -> Seq:
    prompt = (before.tokens if before else []) + sim.tokens(edge, blocks=4)
    return sim.serve(name, prompt, conversation=chat)


@reaches("record released")
@turn_case(
    "CONV-2",
    "CONV-3",
    shape=[*SHAPES, "deepseek-v4", "sinks"],
    turns=[1, 2],
    edge=EDGES,
    partial=ON_OFF,
)
@turn_case("CONV-2", "CONV-3", shape=SHAPES, block=[1, 32], turns=[3], edge=[1])
@turn_case("CONV-3", shape=SHAPES, edge=[-12], count=[8])
def only_the_last_turns_are_kept(sim: Sim, edge: int, count: int = 4) -> None:
    """In many turns of one block, records list pages that earlier records have freed."""
    turns: list[Seq] = []
    for number in range(count):
        turns.append(take_turn(sim, f"turn-{number}", turns[-1] if turns else None, edge))
    look_at(sim, *turns)


@reaches("record released")
@turn_case("CONV-2", "CONV-3", shape=SHAPES, turns=[1, 2], start=["elsewhere", "first-turn"])
def divergent_turn_releases_the_oldest_record(sim: Sim, start: str) -> None:
    first = take_turn(sim, "first", None)
    second = take_turn(sim, "second", first)
    edited = take_turn(sim, "edited", first if start == "first-turn" else None)
    look_at(sim, first, second, edited)


@reaches("turn ends", "hit")
@turn_case("CONV-2", "CONV-4", shape=SHAPES, ran=[0, 1], reason=["aborted", "preempted"])
def cancelled_turn_leaves_the_records_alone(sim: Sim, ran: int, reason: Reason) -> None:
    first = take_turn(sim, "first", None)
    cancelled = sim.admit("cancelled", first.tokens + sim.tokens(blocks=4), conversation="chat")
    if ran:
        sim.advance(cancelled, count=3 * sim.block)
    sim.release(reason, cancelled)
    look_at(sim, first)
    look_at(sim, first, take_turn(sim, "retry", first))


@reaches("turn ends", "no room")
@turn_case("CONV-4", "CONV-2", "PAGE-3", shape=SHAPES, pages=24)
def turn_that_cannot_fit_leaves_the_records_alone(sim: Sim) -> None:
    """A manager that admits the giant turn may evict for it. One that refuses the turn must still
    give every hit."""
    first = take_turn(sim, "first", None)
    giant = first.tokens + sim.tokens(blocks=sim.driver.room)
    sim.abort(sim.try_prefill("giant", giant, conversation="chat"))
    look_at(sim, first, take_turn(sim, "second", first))


@reaches("record released")
@turn_case("CONV-2", "CONV-3", "CONV-4", shape=SHAPES, edge=[0, 1], ending=["finished", "aborted"])
def turn_counts_once_its_prefill_has_ended(sim: Sim, edge: int, ending: Reason) -> None:
    first = take_turn(sim, "first", None, edge)
    second = sim.prefill("second", first.tokens + sim.tokens(blocks=4), conversation="chat")
    sim.decode(second)
    look_at(sim, first, second)
    third = sim.prefill("third", second.tokens + sim.tokens(blocks=4), conversation="chat")
    sim.decode(second, third)
    sim.release(ending, second)
    look_at(sim, second, third)


@reaches("turn ends", "hit")
@turn_case("CONV-1", "CONV-2", "CONV-3", shape=SHAPES, edge=[0, 1])
def page_that_two_conversations_list(sim: Sim, edge: int) -> None:
    ours = take_turn(sim, "ours", None, edge)
    look_at(sim, ours)
    with sim.blame("CONV-1", "CONV-2"):
        sim.serve("theirs", ours.tokens, conversation="other")
    for chat in ("chat", "other"):
        take_turn(sim, f"next-in-{chat}", ours, chat=chat)
        look_at(sim, ours)


@reaches("turn ends", "hit on a live request")
@turn_case("CONV-3", "KV-2", shape=SHAPES, started=ON_OFF)
def page_that_a_request_holds_is_not_freed(sim: Sim, started: bool) -> None:
    first = take_turn(sim, "first", None)
    reader = sim.admit("reader", first.tokens + sim.tokens(1))
    if started:
        sim.advance(reader)
    take_turn(sim, "second", first)
    sim.overwrite_idle_memory()
    sim.advance(reader)


@reaches("turn ends", "hit")
@turn_case("CONV-1", shape=SHAPES, edge=[0, 1])
def requests_without_a_conversation_free_nothing(sim: Sim, edge: int) -> None:
    first = sim.serve("first", sim.tokens(edge, blocks=4))
    second = sim.serve("second", first.tokens + sim.tokens(blocks=4))
    # The second has just hit the first, so what is missing now has been freed.
    with sim.blame("CONV-1", "HYB-2", "SNAP-2"):
        look_at(sim, first)
    look_at(sim, second, take_turn(sim, "tracked", second), first)


def _interleavings() -> list[str]:
    """Every order of the steps of the turns `a` and `b`, with a cancellation at each point.

    A turn's first letter admits it, and the later ones each compute a chunk. A capital cancels it.
    """
    scripts = set()
    for places in combinations(range(1, 6), 2):
        order = "".join("a" if index in (0, *places) else "b" for index in range(6))
        scripts.add(order)
        for cut in range(1, 6):
            for turn in set(order[:cut]) & set(order[cut:]):
                scripts.add(order[:cut] + turn.upper() + order[cut:].replace(turn, ""))
    return sorted(scripts)


@reaches("turn ends", "hit")
@turn_case(
    "CONV-4", "CONV-2", "CONV-3", shape=["gemma"], earlier=ON_OFF, order=_interleavings(), pages=40
)
def overlapping_turns(sim: Sim, earlier: bool, order: str) -> None:
    turns = [take_turn(sim, "earlier", None)] if earlier else []
    stem = turns[0].tokens if turns else sim.tokens(blocks=1)
    for action in order:
        if action.isupper():
            sim.abort(sim.live[action.lower()])
        elif action in sim.live:
            sim.advance(sim.live[action], count=(2 if earlier else 3) * sim.block)
        else:
            turns.append(sim.admit(action, stem + sim.tokens(blocks=4), conversation="chat"))
    sim.finish(*sim.live.values())
    look_at(sim, *turns, take_turn(sim, "later", None))


@reaches("overlapping turns", "batch")
@turn_case("CONV-4", "CALL-1", shape=SHAPES, snapshots=["none", "usual"], first=["a", "b"])
def first_turns_of_a_conversation_share_a_step(sim: Sim, first: str) -> None:
    """Only one of the two requests is tracked. Without a snapshot, it leaves no record."""
    turns = [sim.admit(name, sim.tokens(1, blocks=2), conversation="chat") for name in "ab"]
    sim.advance(*turns[:: 1 if first == "a" else -1])
    sim.finish(*turns)
    look_at(sim, *turns, take_turn(sim, "later", None))


@reaches("turn ends", "eviction")
@turn_case("CONV-5", "PAGE-3", shape=[*SHAPES, "window-only"], turns=[1, 4], pages=12)
@turn_case("CONV-5", "CALL-1", shape=["window-only"], waiting=[1100], pages=12)
def abandoned_conversations_never_cause_a_refusal(sim: Sim, waiting: int = 0) -> None:
    """The turns that wait and never run overflow a table of 1,024 open conversations."""
    sim.abort(
        *(sim.try_admit(f"w{n}", sim.tokens(1), conversation=f"w{n}") for n in range(waiting))
    )
    for number in range(sim.pool_blocks):
        with sim.blame("CONV-5", "PAGE-2"):
            sim.serve(f"turn-{number}", sim.tokens(1, blocks=2), conversation=f"c{number}")


@reaches("turn ends", "eviction")
@turn_case("CONV-6", shape=["window-only", "state-only"], pages=16)
@turn_case(
    "CONV-6", needs=[*NEEDS, Capability.PRIORITIES], shape="window-only", rank=[0, 100], pages=16
)
def listed_pages_are_evicted_last(sim: Sim, rank: int | None = None) -> None:
    details = {} if rank is None else {"priority": rank}
    turn = sim.serve("turn", sim.tokens(blocks=4), conversation="chat", **details)
    for number in range(sim.pool_blocks + 2):
        sim.serve(f"one-off-{number}", sim.tokens(blocks=2), **details)
    hit = sim.visit("next-turn", turn.tokens + sim.tokens(1))
    sim.expect_equal(
        "CONV-6", "the next turn's hit after many one-off prompts", hit, len(turn.tokens)
    )


@reaches("conversation closed", "record released")
@turn_case(
    "CONV-7",
    needs=[*NEEDS, Capability.CLOSE_CONVERSATION],
    shape=SHAPES,
    turns=[1, 2],
    active=ON_OFF,
)
def closing_releases_every_record(sim: Sim, active: bool) -> None:
    first = take_turn(sim, "first", None)
    second, bystander = take_turn(sim, "second", first), take_turn(sim, "other", None, chat="other")
    pending = [sim.admit("pending", sim.tokens(blocks=3), conversation="chat")] if active else []
    for chat in ("chat", "chat", "never-opened"):
        sim.do(CloseConversation(chat))
    if Capability.PROBE in sim.driver.capabilities:
        with sim.blame("CONV-7", "CONV-3"):
            matched = sim.probe(second.tokens)
        is_only_recorded = sim.meets(Premise.COMPUTED_ONCE, Premise.NO_CONNECTOR)
        if is_only_recorded and sim.meets(Premise.WINDOW, Premise.NO_EVICTION):
            sim.expect_equal("CONV-7", "a probe of the last turn", matched, 0)
    sim.advance(*pending)
    look_at(sim, first, second, bystander, take_turn(sim, "afresh", None), *pending)


@reaches("record released", "overlapping turns", "hit in a scope", "abandoned step")
@turn_case("CONV-2", "CONV-3", needs=[*NEEDS, *_SALT_AND_RUN_AHEAD], shape=SHAPES, store=[True])
@turn_case(
    "CONV-2",
    "CONV-3",
    needs=[*NEEDS, *_SALT_AND_RUN_AHEAD],
    traits={"recovers_sync_loads": True},
    shape=SHAPES,
    connector=[True],
)
def turns_that_are_loaded_from_outside(sim: Sim) -> None:
    """The second turn's load fails. A retry overlaps the last turn, and is aborted while it has a
    step reserved."""
    turns: list[Seq] = []
    chat: dict[str, Any] = {"conversation": "chat", "scope": Scope(salt="tenant")}
    for number, load in enumerate(["synchronous", "failing", "synchronous", "synchronous"]):
        prompt = (turns[-1].tokens if turns else []) + sim.tokens(blocks=4)
        offer = {"external": len(prompt) - 2 * sim.block, "load": load}
        details = chat | offer if sim.config.connector else chat
        turns.append(sim.admit(f"turn-{number}", prompt, **details))
        if number == 3:
            sim.advance(turns[-1], count=1)
            retry = sim.admit("retry", prompt + sim.tokens(2), **chat)
            sim.advance(retry, count=1)
            sim.do(Reserve({retry.name: 1}))
            sim.abort(retry)
            sim.do(Run())
        sim.advance(turns[-1])
        sim.finish(turns[-1])
    for turn in turns:
        sim.visit(f"after-{turn}", turn.tokens + sim.tokens(1), scope=turn.scope)


_TENANTS = {"salt": (Scope(salt="a"), Scope(salt="b")), "lora": (Scope(1), Scope(2))}


@reaches("turn ends")
@turn_case("CONV-8", needs=[*NEEDS, Capability.SALT], shape=SHAPES, field=["salt"], overlap=ON_OFF)
@turn_case("CONV-8", needs=[*NEEDS, Capability.LORA], shape=["gemma"], field=["lora"])
def two_tenants_use_one_conversation_id(sim: Sim, field: str, overlap: bool = False) -> None:
    ours, theirs = _TENANTS[field]
    turn = sim.admit("ours", sim.tokens(blocks=4), conversation="chat", scope=ours)
    sim.advance(turn, count=sim.block if overlap else 4 * sim.block)
    other = sim.admit("theirs", sim.tokens(blocks=4), conversation="chat", scope=theirs)
    sim.advance(other, count=sim.block)
    warnings = [notice.message for notice in sim.driver.notices if notice.topic == "overlap"]
    sim.expect_equal("CONV-8", "the warnings at another tenant's turn", warnings, [])
    for seq in turn, other:
        sim.advance(seq)
        sim.finish(seq)
    hit = sim.visit("next-turn", turn.tokens + sim.tokens(1), scope=ours)
    sim.expect_equal("CONV-8", "a hit after another tenant's turn", hit, len(turn.tokens))
