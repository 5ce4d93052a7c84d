"""Names the situations that a walk reaches, to show that its inputs are well aimed."""

from collections import Counter
from collections.abc import Callable

from kvconform.engine.sequence import Seq
from kvconform.engine.sim import Sim
from kvconform.scenario import format as fmt


def _first_runners(sim: Sim) -> list[Seq]:
    return [seq for seq in sim.live.values() if seq.first_step == sim.forward.step]


def _hit(test: Callable[[Sim, Seq], object]) -> Callable[[Sim, fmt.Step], object]:
    return lambda sim, step: (
        step.op == "step" and any(seq.hit and test(sim, seq) for seq in _first_runners(sim))
    )


def _newest(test: Callable[[Sim, Seq], object]) -> Callable[[Sim, fmt.Step], object]:
    return lambda sim, step: (
        isinstance(step, fmt.Admit)
        and step.request in sim.live
        and test(sim, sim.live[step.request])
    )


def _lookalikes(sim: Sim, seq: Seq) -> list[Seq]:
    first = seq.tokens[: sim.block]
    return [s for s in sim.admitted if s.position >= sim.block and s.tokens[: sim.block] == first]


def _ungranted(sim: Sim, step: fmt.Step) -> bool:
    return (
        isinstance(step, fmt.Batch)
        and step.op == "step"
        and any(name not in sim.trace[-1][0] for name in step.wanted)
    )


SITUATIONS: dict[str, Callable[[Sim, fmt.Step], object]] = {
    "a hit inside a block": _hit(lambda sim, seq: (seq.hit or 0) % sim.block),
    "a hit of all but the last token": _hit(lambda sim, seq: seq.hit == seq.prompt_length - 1),
    "a hit after eviction": _hit(lambda sim, seq: sim.model.budget.may_have_evicted),
    "a hit on a state": _hit(lambda sim, seq: sim.config.has_state),
    "a hit past a window": _hit(
        lambda sim, seq: any(not r.is_state and r.recent < (seq.hit or 0) for r in sim.rules)
    ),
    "a hit with media": _hit(lambda sim, seq: any(m.stop <= (seq.hit or 0) for m in seq.media)),
    "a hit with pages in a lower tier": _hit(
        lambda sim, seq: (
            sim.config.has_tiers and any(u.cached for u in sim.usage()[len(sim.rules) :])
        )
    ),
    "four sharers": _hit(
        lambda sim, seq: sum(s.name in sim.live for s in _lookalikes(sim, seq)) >= 4
    ),
    "equal tokens in another scope": _newest(
        lambda sim, seq: any(s.scope != seq.scope for s in _lookalikes(sim, seq))
    ),
    "equal tokens with other media": _newest(
        lambda sim, seq: any(s.media != seq.media for s in _lookalikes(sim, seq))
    ),
    "a prompt that ends on a boundary": _newest(
        lambda sim, seq: seq.prompt_length % sim.block == 0
    ),
    "a sixth turn": _newest(
        lambda sim, seq: sum(s.request.conversation == "chat" for s in sim.admitted) == 6
    ),
    "a preempted request that returns": _newest(
        lambda sim, seq: sum(s.name == seq.name for s in sim.admitted) > 1
    ),
    "a prompt one page too long": lambda sim, step: (
        isinstance(step, fmt.Admit) and len(step.tokens) > sim.pool_blocks * sim.block
    ),
    "a request that gets nothing": _ungranted,
    "a full pool": lambda sim, step: (
        step.op == "step" and sim.trace[-1][1][0] == sim.layout.pools[0].pages
    ),
    "overlapping turns": lambda sim, step: any(n.topic == "overlap" for n in sim.notices),
    "a record that frees pages": lambda sim, step: sim.model.ledger.freed,
    "a release with a step reserved": lambda sim, step: (
        isinstance(step, fmt.Release) and sim.steps_ahead
    ),
    "a release during a load": lambda sim, step: (
        isinstance(step, fmt.Release) and step.request in sim.connector.loads
    ),
    "a failed synchronous load": lambda sim, step: any(
        write.is_garbage and write.writer != "the connector" for write in sim.forward.writes[-8:]
    ),
    "a rewind of every draft": lambda sim, step: isinstance(step, fmt.Accept) and not step.count,
    **{
        f"the step {op}": lambda sim, step, op=op: step.op == op
        for op in ("revert", "suspend", "reset", "close", "load-fails", "load-ends", "save-ends")
    },
}


def watcher(sim: Sim, reached: Counter[str]) -> Callable[[fmt.Step], None]:
    def watch(step: fmt.Step) -> None:
        reached["steps"] += 1
        reached.update(name for name, holds in SITUATIONS.items() if holds(sim, step))

    return watch
