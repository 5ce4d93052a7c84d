"""Transfers that never end, and offers that are taken up too late."""

from functools import partial
from typing import Any

from kvconform.cases.registry import ON_OFF, case, reaches
from kvconform.ops.clock import Wait
from kvconform.ops.steps import Step
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Reason
from kvconform.sim.sim import Sim

TIMEOUT = 30
timed_case = partial(case, connector=True, transfer_timeout=TIMEOUT, pages=12)


def _begin_load(sim: Sim, name: str) -> None:
    sim.admit(name, sim.tokens(1, blocks=3), external=3 * sim.block, load="asynchronous")
    sim.do(Step({name: 1}))


def _outwait(sim: Sim) -> None:
    sim.do(Wait(TIMEOUT + 1))
    sim.idle()
    sim.idle()


@reaches("cancelled transfer")
@timed_case("CLOCK-1", "CLOCK-2", then=["runs", "aborted"])
def load_never_ends(sim: Sim, then: str) -> None:
    _begin_load(sim, "alice")
    alice = sim.live["alice"]
    if then == "aborted":
        sim.abort(alice)
    _outwait(sim)
    with sim.blame("CLOCK-2", "KV-1", "KV-2"):
        if then == "runs":
            sim.advance(alice)
            sim.finish(alice)
        sim.serve("bob", alice.tokens)


@reaches("cancelled transfer")
@timed_case("CLOCK-1", "PAGE-3", reason=["finished", "aborted"])
def save_never_ends(sim: Sim, reason: Reason) -> None:
    sim.release(reason, sim.prefill("alice", sim.tokens(1, blocks=3)), save=True)
    _outwait(sim)
    sim.leave_room_for(0)


@reaches("asynchronous load")
@timed_case("CLOCK-2", "KV-2")
def overdue_load_writes_unless_it_is_cancelled(sim: Sim) -> None:
    _begin_load(sim, "alice")
    sim.abort(sim.live["alice"])
    sim.do(Wait(TIMEOUT + 1))
    bob = sim.filler(sim.idle_blocks())
    with sim.blame("CLOCK-2", "KV-1", "KV-2"):
        if "alice" in sim.driver.connector.loads:
            sim.do(Transfer("alice", "load-writes"))
        sim.idle()
    sim.abort(bob)


@reaches("no room")
@timed_case("CLOCK-2", "KV-1", load=["synchronous", "asynchronous"], is_late=ON_OFF)
def offer_waits_for_room(sim: Sim, load: Any, is_late: bool) -> None:
    hog = sim.take_all_but(1)
    alice = sim.try_admit("alice", sim.tokens(1, blocks=3), external=3 * sim.block, load=load)
    sim.do(Step({"alice": 1}))
    sim.do(Wait(TIMEOUT + 1 if is_late else TIMEOUT))
    sim.abort(hog)
    if alice is None:
        return
    with sim.blame("CLOCK-2", "KV-1", "KV-2"):
        sim.do(Step({"alice": 1}))
        if "alice" in sim.driver.connector.loads:
            sim.do(Transfer("alice", "load-ends"))
        sim.advance(alice)


@reaches("asynchronous load", "save")
@timed_case("CLOCK-3")
def slow_transfers_end_in_time(sim: Sim) -> None:
    """The request's wait, its load and its save each take nearly the whole timeout."""
    hog = sim.take_all_but(1)
    tokens = sim.tokens(1, blocks=3)
    alice = sim.try_admit("alice", tokens, external=3 * sim.block, load="asynchronous")
    sim.do(Wait(TIMEOUT - 1))
    sim.abort(hog)
    if alice is None:
        return
    sim.do(Step({"alice": 1}))
    sim.do(Wait(TIMEOUT - 1))
    sim.idle()
    if "alice" in sim.driver.connector.loads:
        sim.do(Transfer("alice", "load-ends"))
    sim.advance(alice)
    sim.release("finished", alice, save=True)
    sim.do(Wait(TIMEOUT - 1))
    sim.idle()
