"""Serves a trace's requests from a manager, one at a time, and counts what is reused."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kvconform.checks.contents import ContentCheck
from kvconform.driver.config import Config, Subject
from kvconform.driver.errors import NoRoom, NoVerdict, Violation
from kvconform.driver.state import Seq
from kvconform.ops.cache import Shutdown
from kvconform.ops.clock import Wait
from kvconform.ops.requests import Admit, Release
from kvconform.ops.steps import Append, advance
from kvconform.perf.workloads.retention import Rule, ranges_for
from kvconform.perf.workloads.schedule import Turn
from kvconform.sim.loop import Loop

Passes = Callable[[], Iterable[Turn]]
"""Each call begins a pass over the requests of a trace."""

_REMEMBERED_ACCESSES = 128


@dataclass
class Totals:
    requests: int = 0
    input_tokens: int = 0
    reused_tokens: int = 0
    refused_requests: int = 0
    """Requests for which the manager found no room. They count as reusing nothing."""

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(1, self.input_tokens)


class Replay:
    def __init__(
        self,
        subject: Subject,
        config: Config,
        retention: Sequence[Rule] = (),
        *,
        check: bool,
        decode: bool,
    ) -> None:
        self._loop, self._retention, self._decode = Loop(subject), retention, decode
        self.totals = Totals()
        try:
            self._driver = self._loop.start(
                replace(config, books_only=not check, padded_states=True)
            )
        except Violation as refusal:  # The settings are the user's, so it may be right to refuse.
            raise NoVerdict(f"no manager with these settings: {refusal.finding.message}") from None
        if check:
            contents = ContentCheck(self._driver, remembered=_REMEMBERED_ACCESSES)
            self._driver.watch(contents.observe)

    def run(self, turns: Iterable[Turn]) -> Totals:
        for turn in turns:
            self.serve(turn)
        self.close()
        return self.totals

    def serve(self, turn: Turn) -> int:
        """Returns how many tokens the request reused."""
        self.totals.requests += 1
        name = f"request-{self.totals.requests}"
        seconds = int(turn.time) - self._driver.connector.now
        if self._retention and seconds:
            self._loop.do(Wait(seconds))
        ranges = ranges_for(turn, self._retention)
        self._loop.do(Admit(turn.prompt.tokens(), name, turn.conversation, retention=ranges))
        output = turn.output if self._decode else 0
        hit = self._finish(self._driver.live.get(name), output, turn.reply)
        self.totals.input_tokens += turn.prompt.length
        self.totals.reused_tokens += hit or 0
        self.totals.refused_requests += hit is None
        self._loop.forget_history()
        return hit or 0

    def free_blocks(self) -> int:
        """How many more blocks every group can have on the device before anything is evicted."""
        groups_in = Counter(group.pool for group in self._driver.layout.groups)
        usages = self._driver.usage()
        return min(usages[pool].free // groups for pool, groups in groups_in.items())

    def close(self) -> None:
        self._loop.do(Shutdown())

    def _finish(self, seq: Seq | None, output: int, sampled: int) -> int | None:
        """The request's hit, or `None` if it could not run to its end."""
        if seq is None:
            return None
        # The last token that is sampled is never computed.
        while self._compute(seq) and len(seq.tokens) < seq.prompt_length + output - 1:
            self._loop.do(Append({seq.name: sampled}))
        self._loop.do(Release(seq.name, "abort" if seq.remaining else "finish"))
        return None if seq.remaining else seq.hit

    def _compute(self, seq: Seq) -> bool:
        chunk = self._driver.config.llm_args["max_num_tokens"]
        with suppress(NoRoom):
            for step in advance(self._driver, [seq], chunk=chunk):
                had_run = seq.was_granted
                self._loop.do(step)
                if had_run and not seq.was_granted:  # It is alone, so preempting it makes no room.
                    break
        return not seq.remaining
