"""Feeds a scenario's steps to the loop, and holds what they measure against their `expect`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from kvconform.driver.errors import NoRoom
from kvconform.driver.state import Seq
from kvconform.ops.fields import Bounds
from kvconform.ops.requests import Admit, Release
from kvconform.scenario.format import Scenario
from kvconform.sim.sim import Sim

_USUAL_CLAUSES = {"reused": "REUSE-3", "matched": "REUSE-3", "blocks": "PAGE-1"}


def play(scenario: Scenario, first: Sim) -> None:
    sims = {"": first}
    # Admissions that expect a hit which the manager has not told yet.
    unjudged: dict[Seq, tuple[Sim, str, Mapping[str, Any]]] = {}

    def judge_hits(*ending: Seq | None) -> None:
        """Judge each hit that has become known.

        A queued request tells its hit only by running. One that is `ending` first runs for one
        token, so that its expectation is not skipped.
        """
        for seq, (sim, where, expect) in list(unjudged.items()):
            told = seq.hit is not None and not sim.driver.connector.offers.get(seq.name)
            if seq in ending and not (told or seq.was_granted):
                sim.advance(seq, count=1)
            if told or seq.was_granted:
                del unjudged[seq]
                _judge(sim, where, expect, {"reused": seq.hit or 0})

    with ExitStack() as managers:
        for number, step in enumerate(scenario.steps, start=1):
            if step.manager not in sims:
                config = scenario.managers[step.manager].config(first.config)
                other = first.sibling(step.manager, **vars(config))
                sims[step.manager] = managers.enter_context(other)
            sim, where = sims[step.manager], f"step {number} ({step.op})"
            if scenario.lenient and sim.loop.unmet_precondition(step):
                continue
            with ExitStack() as blames:
                for found_as, clause in scenario.blame.items():
                    blames.enter_context(sim.blame(clause, found_as))
                judge_hits(sim.live.get(step.request) if isinstance(step, Release) else None)
                measures, expect = sim.do(step), getattr(step, "expect", None)
                if isinstance(step, Admit) and step.request in sim.live:
                    if expect and expect.get("reused") is not None:
                        unjudged[sim.live[step.request]] = sim, f"{where}, {step.request}", expect
                elif isinstance(step, Admit) and not scenario.lenient:
                    raise NoRoom(f"{where}: {step.request!r} was refused: the pool is too small")
                elif measures and expect is not None:
                    _judge(sim, where, expect, measures)
                judge_hits()
        judge_hits(*unjudged)


def _judge(sim: Sim, where: str, expect: Mapping[str, Any], measures: Mapping[str, int]) -> None:
    for name, found in measures.items():
        is_counter = name not in _USUAL_CLAUSES  # A counter that `expect` leaves out must be 0.
        expected = expect.get(name, 0 if is_counter else None)
        if expected is None:
            continue
        bounds = Bounds(min=expected, max=expected) if isinstance(expected, int) else expected
        too_many = bounds.max is not None and found > bounds.max
        clause = expect.get("clause") or _USUAL_CLAUSES.get(name, "STAT-1")
        least = sim.required_hit(bounds.min) if name in ("reused", "matched") else bounds.min
        sim.expect(
            "REUSE-1" if too_many and clause == "REUSE-3" else clause,
            least <= found and not too_many,
            f"`{name}` is not what the scenario expects",
            gist=f"{where}, {name}",
            at=where,
            expected=expected,
            found=found,
        )
