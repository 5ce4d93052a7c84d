"""Runs a scenario's steps on the engine."""

from collections import Counter
from collections.abc import Mapping

from kvconform.engine.errors import NoVerdict
from kvconform.engine.sequence import Seq
from kvconform.engine.sim import Sim
from kvconform.protocol import Reason
from kvconform.scenario import format as fmt

_REASONS: dict[str, Reason] = {"finish": "finished", "abort": "aborted", "preempt": "preempted"}


def play(scenario: fmt.Scenario, sim: Sim) -> None:
    player = _Player(sim)
    for number, step in enumerate(scenario.steps, start=1):
        player.where = f"step {number} ({step.op})"
        player.play(step)
        player.check_hits()
    player.finish()


class _Player:
    def __init__(self, sim: Sim) -> None:
        self._sim = sim
        self.where = ""
        self._counted: Counter[str] = Counter()
        self._unjudged: dict[Seq, tuple[str, fmt.ExpectReused]] = {}
        """Admissions whose hit the manager has not told yet."""

    def play(self, step: fmt.Step) -> None:
        sim = self._sim
        match step:
            case fmt.Admit():
                sim.connector.offers[step.request] = step.external
                seq = sim.admit(
                    step.request,
                    fmt.expand(step.tokens),
                    scope=step.scope.value(),
                    media=[item.value() for item in step.media],
                    conversation=step.conversation,
                    prefill_only=step.prefill_only,
                )
                self._unjudged[seq] = self.where, step.expect
            case fmt.Prefill():
                sim.advance(sim.live[step.request], count=step.count)
                self._check_blocks(step)
            case fmt.Decode():
                for token in fmt.expand(step.tokens):
                    self._append({step.request: token})
                    sim.advance(sim.live[step.request])
                self._check_blocks(step)
            case fmt.Release():
                self._force_hit(sim.live[step.request])
                sim.release(sim.live[step.request], _REASONS[step.op])
            case fmt.Probe():
                media = [item.value() for item in step.media]
                matched = sim.probe(fmt.expand(step.tokens), step.scope.value(), media)
                self._check(self.where, step.expect, "matched", matched, "REUSE-3")
            case fmt.Append():
                self._append(step.sampled)
            case fmt.Batch():
                wanted = {sim.live[name]: count for name, count in step.wanted.items()}
                sim.reserve({seq: count for seq, count in wanted.items() if seq.remaining})
                (sim.run if step.op == "step" else sim.revert)()
            case fmt.Close():
                sim.close_conversation(step.conversation)
            case fmt.Counts():
                self._check_counts(step)

    def check_hits(self) -> None:
        for seq in [seq for seq in self._unjudged if self._knows_hit(seq)]:
            where, expect = self._unjudged.pop(seq)
            self._check(f"{where}, request {seq}", expect, "reused", seq.hit or 0, "REUSE-3")

    def _knows_hit(self, seq: Seq) -> bool:
        return seq.was_granted or (seq.hit is not None and not self._sim.connector.offers[seq.name])

    def finish(self) -> None:
        for seq in list(self._unjudged):
            self._force_hit(seq)

    def _force_hit(self, seq: Seq) -> None:
        """A queued request tells its hit only by running, and an expectation is never skipped."""
        if seq in self._unjudged and self._unjudged[seq][1].reused is not None:
            self._sim.advance(seq, count=1)
            self.check_hits()

    def _append(self, sampled: Mapping[str, int]) -> None:
        for name in sampled:
            if self._sim.live[name].remaining or self._sim.live[name].request.prefill_only:
                raise NoVerdict(f"{self.where}: {name!r} is not ready for a generated token")
        self._sim.append({self._sim.live[name]: token for name, token in sampled.items()})

    def _check_counts(self, step: fmt.Counts) -> None:
        if self._sim.stats is None:
            raise NoVerdict(f"{self.where}: statistics are not read where there is a connector")
        for name, count in self._sim.stats.reported.items():
            self._compare(
                self.where, name, step.expect.get(name, 0), count - self._counted[name], "STAT-1"
            )
        self._counted = self._sim.stats.reported.copy()

    def _check_blocks(self, step: fmt.Prefill | fmt.Decode) -> None:
        blocks = len(set(self._sim.pages(self._sim.live[step.request])))
        self._check(
            f"{self.where}, request {step.request}", step.expect, "blocks", blocks, "PAGE-1"
        )

    def _check(self, where: str, expect: fmt.Expect, name: str, found: int, clause: str) -> None:
        if (expected := getattr(expect, name)) is not None:
            self._compare(where, name, expected, found, expect.clause or clause)

    def _compare(
        self, where: str, name: str, expected: int | fmt.Bounds, found: int, clause: str
    ) -> None:
        bounds = fmt.Bounds(min=expected, max=expected) if isinstance(expected, int) else expected
        too_many = bounds.max is not None and found > bounds.max
        self._sim.expect(
            "REUSE-1" if too_many and clause == "REUSE-3" else clause,
            bounds.min <= found and not too_many,
            f"`{name}` is not what the scenario expects",
            at=where,
            expected=expected,
            found=found,
        )
