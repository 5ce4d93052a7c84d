"""Runs a scenario's steps on the engine."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from kvconform.engine.errors import NoVerdict, Refused
from kvconform.engine.sequence import Seq
from kvconform.engine.sim import Sim
from kvconform.protocol import Reason, Request
from kvconform.scenario import format as fmt
from kvconform.scenario.lawful import objection

_REASONS: dict[str, Reason] = {"finish": "finished", "abort": "aborted", "preempt": "preempted"}


def play(scenario: fmt.Scenario, sim: Sim) -> None:
    player = Player(sim, lenient=scenario.lenient)
    for number, step in enumerate(scenario.steps, start=1):
        player.where = f"step {number} ({step.op})"
        player.play(step)
        player.check_hits()
    player.finish()


class Player:
    def __init__(self, sim: Sim, *, lenient: bool) -> None:
        self._sim, self._lenient = sim, lenient
        self.where = ""
        self._counted: Counter[str] = Counter()
        self._unjudged: dict[Seq, tuple[str, fmt.ExpectReused]] = {}
        """Admissions whose hit the manager has not told yet."""

    def play(self, step: fmt.Step) -> bool:
        """False if the step is not lawful, and has been skipped."""
        if problem := objection(self._sim, step):
            if self._lenient:
                return False
            raise NoVerdict(f"{self.where}: {problem}")
        self._perform(step)
        return True

    def _perform(self, step: fmt.Step) -> None:
        sim = self._sim
        match step:
            case fmt.Admit():
                self._admit(step)
            case fmt.Prefill():
                sim.advance(sim.live[step.request], count=step.count)
                self._check_blocks(step)
            case fmt.Decode():
                for token in fmt.expand(step.tokens):
                    self.play(fmt.Append(op="append", sampled={step.request: token}))
                    sim.advance(sim.live[step.request])
                self._check_blocks(step)
            case fmt.Release():
                self._force_hit(sim.live[step.request])
                if step.save:
                    sim.connector.saving.add(step.request)
                sim.release(sim.live[step.request], _REASONS[step.op])
            case fmt.Probe():
                media = [item.value() for item in step.media]
                matched = sim.probe(fmt.expand(step.tokens), step.scope.value(), media)
                self._check(self.where, step.expect, "matched", matched, "REUSE-3")
            case fmt.Append():
                sim.append({sim.live[name]: token for name, token in step.sampled.items()})
            case fmt.Batch():
                self._batch(step)
            case fmt.Bare():
                (sim.run if step.op == "run" else sim.reset)()
            case fmt.Event():
                self._event(step)
            case fmt.Propose():
                sim.propose(sim.live[step.request], fmt.expand(step.tokens))
            case fmt.Accept():
                sim.accept(sim.live[step.request], step.count)
            case fmt.Close():
                sim.close_conversation(step.conversation)
            case fmt.Counts():
                self._check_counts(step)

    def _admit(self, step: fmt.Admit) -> None:
        name, script = step.request, self._sim.connector
        script.offers[name] = step.external
        for names, load in ((script.delayed, "asynchronous"), (script.failing, "failing")):
            (names.add if step.load == load else names.discard)(name)
        request = Request(
            name,
            fmt.expand(step.tokens),
            step.scope.value(),
            [item.value() for item in step.media],
            step.conversation,
            step.prefill_only,
            step.priority,
        )
        seq = self._sim.submit(request)
        if seq is None and not self._lenient:
            raise Refused(f"{self.where}: {name!r} was refused: the pool is too small")
        if seq and step.expect.reused is not None:
            self._unjudged[seq] = self.where, step.expect

    def _batch(self, step: fmt.Batch) -> None:
        sim = self._sim
        wanted = {sim.live[name]: count for name, count in step.wanted.items() if name in sim.live}
        sim.reserve(wanted)
        if step.op != "reserve":
            (sim.run if step.op == "step" else sim.revert)()

    def _event(self, step: fmt.Event) -> None:
        sim = self._sim
        actions: dict[str, Callable[[Seq], None]] = {
            "suspend": sim.suspend,
            "load-writes": sim.transfers.land,
            "load-ends": sim.end_load,
            "load-fails": partial(sim.end_load, fails=True),
            "save-reads": sim.transfers.read_for_save,
            "save-ends": sim.transfers.end_save,
        }
        actions[step.op](next(seq for seq in sim.holders() if seq.name == step.request))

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
        if seq in self._unjudged:
            self._sim.advance(seq, count=1)
            self.check_hits()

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
