"""The serving engine's part: the few operations from which every case is made, each one checked."""

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kvconform.engine.accounts import checked_usage, judge_refusal
from kvconform.engine.backend import Backend
from kvconform.engine.config import Config, Settings
from kvconform.engine.connector import ScriptedConnector
from kvconform.engine.errors import Violation
from kvconform.engine.forms import require_form
from kvconform.engine.forward import Access, Forward
from kvconform.engine.mirror import Mirror
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.model.conversations import ConversationModel
from kvconform.engine.recording import Recording
from kvconform.engine.sequence import Prompt, Seq
from kvconform.engine.starts import Starts
from kvconform.engine.statistics import StatsAudit
from kvconform.engine.subject import Subject
from kvconform.engine.transfers import Transfers
from kvconform.protocol import Admission, Capability, Copy, Notice, Reason, Request, Usage

Granted = dict[Seq, range]

PATIENCE = 3
"""How many steps in a row may grant nothing to requests that fit."""


class _Reserved(NamedTuple):
    granted: Granted
    copies: list[Copy]


class Engine:
    def __init__(self, subject: Subject, config: Config, folder: Path | None) -> None:
        """`folder` is for a disk tier or a store."""
        self.subject, self.config = subject, config
        self.capabilities = declared = subject.declaration.capabilities
        self.connector = ScriptedConnector()
        self.recording = Recording(config, self.connector)
        setup = config.setup(subject, self.connector, folder)
        self.backend = backend = Backend(subject.implementation, declared, setup)
        self.layout = backend.layout
        self.forward = Forward(backend, config.layers, declared)
        self.rules = self.forward.rules
        self.settings = Settings.of(config, declared, self.layout.traits)
        self.model = CacheModel(self.settings, self.layout, self.rules)
        self.conversations = ConversationModel(self.model)
        self.starts = Starts(self.model, self.conversations)
        self.transfers = Transfers(self.connector, self.forward, self.recording, config.block)
        plain = not (config.connector or config.store or config.max_drafts)
        self.stats = (
            StatsAudit(backend, self.model) if plain and Capability.STATS in declared else None
        )
        self.mirror = (
            Mirror(backend, self.rules) if config.setting("event_buffer_max_size") else None
        )
        self.live: dict[str, Seq] = {}
        self.notices: list[Notice] = []
        self.trace: list[tuple[dict[str, range], list[int]]] = []
        """For each step, what was granted and how many pages of each pool were in use."""
        self._reserved: deque[_Reserved] = deque()
        self._fruitless_steps = 0

    @property
    def steps_ahead(self) -> int:
        """How many steps are reserved and have not run."""
        return len(self._reserved)

    def submit(self, request: Request) -> Seq | None:
        """Offer a request to the manager. `None` if it is refused."""
        seq = Seq(request, self.config.model)
        self.recording.admit(request)
        answer = self.backend.admit(request)
        if answer is Admission.REFUSED:
            self.starts.forget_probe()
            if not self.model.budget.can_never_fit(seq):
                self._refused(f"{seq} is refused", seq)
            self._check_nothing_counted("STAT-2")
            self.usage()
            return None
        self.live[seq.name] = seq
        self.starts.admitted.append(seq)
        seq.begins_anywhere = self.config.store
        if isinstance(answer, int) and not seq.begins_anywhere:
            self.starts.begin(seq, self.transfers.local_hit(seq, answer))
            self.conversations.arrived(seq)
        return seq

    def append(self, sampled: Mapping[Seq, int]) -> None:
        self.recording.batch("append", "sampled", sampled)
        self.backend.call("append", {seq.name: token for seq, token in sampled.items()})
        for seq, token in sampled.items():
            seq.append(token)

    def step(self, wanted: Mapping[Seq, int]) -> Granted:
        """Reserve, run and report one step. Returns what was granted."""
        granted = self.reserve(wanted)
        self.run()
        return granted

    def reserve(self, wanted: Mapping[Seq, int]) -> Granted:
        self.recording.batch("reserve", "wanted", wanted)
        wanted = {seq: min(count, seq.remaining) for seq, count in wanted.items() if seq.remaining}
        loads_before = set(self.connector.loads)
        pending = {
            seq: self._pending_writes(seq) for step in self._reserved for seq in step.granted
        }
        reservation = self.backend.reserve({seq.name: count for seq, count in wanted.items()})
        named = [*reservation.granted, *reservation.preempted]
        require_form(all(name in self.live for name in named), "reserve", "live requests", named)
        for name in reservation.preempted:
            self._refused(f"{name} is preempted")
            self._abandon(self.live[name], pending.get(self.live[name], ()))
            self.conversations.preempted(self.live[name])
            self._requeue(self.live[name])
        for name in self.connector.loads.keys() - loads_before:
            self.model.loading(self.connector.loads[name])
        granted = {self.live[name]: span for name, span in reservation.granted.items()}
        if len(granted) > 1 and self.settings.traits.publishes == "reserved":
            for seq, span in granted.items():
                self.model.allow(seq, range(span.stop) if self.config.connector else span)
        # Those that already run go first, so that a hit is judged with their allocations known.
        for seq, span in sorted(granted.items(), key=lambda item: item[0].hit is None):
            if not seq.was_granted:
                self._first_grant(seq, span.start, granted)
            self._take_grant(seq, span)
        self.starts.forget_probe()
        self._reserved.append(_Reserved(granted, list(reservation.copies)))
        self._check_progress(wanted, granted)
        self.notices += reservation.notices
        self.conversations.check_warnings(self.notices)
        return granted

    def run(self) -> None:
        """Run the oldest step that is reserved, and report it."""
        self.recording.conclude("run", is_only_reservation=self.steps_ahead == 1)
        granted, copies = self._reserved.popleft()
        self.forward.step += 1
        self.forward.memory.apply(copies)
        tainted = self.transfers.before_step(granted) if self.config.connector else []
        running = [
            seq
            for seq in self.live.values()
            if seq not in tainted and (seq in granted or (seq.first_step and not seq.suspended))
        ]
        usages = self.usage(least=self.forward.run(running, granted))
        spans = {seq.name: span for seq, span in granted.items()}
        self.trace.append((spans, [usage.in_use for usage in usages]))
        failed = [self.live[name] for name in self.connector.failed if name in self.live]
        self._change_cache("computed", dict(spans))
        for seq, span in granted.items():
            if seq not in tainted:
                self._computed(seq, span)
        for seq in dict.fromkeys(tainted + failed):
            self._requeue(seq)
            seq.begins_anywhere = True
            self.model.restarted(seq)
        self.model.leaving = [
            seq for seq in self.model.leaving if self.connector.is_busy_with(seq.name)
        ]
        if self.stats and not self._reserved:
            self.stats.check(granted, None if granted else "STAT-2")

    def revert(self) -> None:
        """Give the last reservation back instead of running it."""
        self.recording.conclude("revert", is_only_reservation=self.steps_ahead == 1)
        granted, copies = self._reserved.pop()
        self.forward.memory.apply(copies)
        self._change_cache("revert", {seq.name: span for seq, span in granted.items()})
        for seq, span in granted.items():
            seq.reserved = span.start
            self.model.reverted(seq)
        self.usage()
        if self.stats:
            self.stats.check(granted, "STAT-2")

    def release(self, seq: Seq, reason: Reason) -> None:
        self.recording.release(seq, reason)
        if self._reserved and seq in self._reserved[0].granted:
            self._abandon(seq, self._pending_writes(seq))
        self._change_cache("release", seq.name, reason)
        del self.live[seq.name]
        self.connector.questions.pop(seq.name, None)
        if self.connector.is_busy_with(seq.name):
            self.model.leaving.append(seq)
        self.model.released(seq, reason)
        self.conversations.end_turn(seq)
        self._check_nothing_counted("STAT-2")

    def look_up(self, prompt: Prompt) -> int:
        """Probe the manager."""
        self.recording.probe(prompt)
        before = self.backend.usage()
        if self.mirror:
            self.mirror.catch_up()
        self._check_nothing_counted("STAT-2")
        matched = self.backend.count("probe", prompt.scope, [*prompt.tokens], prompt.media)
        if (after := self.backend.usage()) != before:
            raise Violation("PROBE-2", "a probe changed the usage", expected=before, found=after)
        self._check_nothing_counted("PROBE-2")
        if self.mirror and self.mirror.catch_up():
            raise Violation("PROBE-2", "a probe caused an event")
        self.starts.probed(prompt, matched)
        if self.mirror:
            self.mirror.check(prompt, matched)
        return matched

    def propose(self, seq: Seq, drafts: Sequence[int]) -> None:
        self.recording.note("propose", seq, tokens=drafts)
        self.backend.call("propose", seq.name, list(drafts))
        for token in drafts:
            seq.append(token)
        seq.drafts = len(drafts)

    def accept(self, seq: Seq, count: int) -> None:
        self.recording.note("accept", seq, count=count)
        self._change_cache("accept", seq.name, count)
        seq.rewind(len(seq.tokens) - seq.drafts + count)
        self.model.computed(seq)

    def suspend(self, seq: Seq) -> None:
        self.recording.note("suspend", seq)
        self._change_cache("suspend", seq.name)
        seq.suspended = True
        self.model.suspended(seq)

    def end_load(self, seq: Seq, *, fails: bool = False) -> None:
        """The manager hears of it in the next step."""
        self.model.allow(seq, range(self.transfers.end_load(seq, fails=fails).stop))

    def close_conversation(self, conversation: str) -> None:
        self.recording.note("close", conversation=conversation)
        self._change_cache("close_conversation", conversation)
        self.conversations.closed(conversation)

    def reset(self) -> None:
        self.recording.note("reset")
        self._change_cache("reset")
        self.model.reset()
        self.conversations.reset()

    def usage(self, least: Mapping[int, int] | None = None) -> Sequence[Usage]:
        return checked_usage(self.backend, self.model, self.holders(), least or {})

    def holders(self) -> list[Seq]:
        """The live requests, and the released ones that a transfer still uses."""
        return [*self.live.values(), *self.model.leaving]

    def _change_cache(self, method: str, *arguments: object) -> None:
        """Make a call after which a hit need not be what the last probe said."""
        self.starts.forget_probe()
        self.backend.call(method, *arguments)

    def _pending_writes(self, seq: Seq) -> list[list[Access]]:
        """By group, what the request's pending step writes, whatever becomes of the request."""
        span = self._reserved[0].granted[seq]
        return [self.forward.written(seq, group, span) for group in range(len(self.rules))]

    def _abandon(self, seq: Seq, writes: Sequence[list[Access]]) -> None:
        """Nobody waits for the request's pending step any more, if it has one."""
        if writes:
            step = self._reserved[0]
            self.forward.memory.apply(step.copies)
            step.copies.clear()
            self.transfers.load_now(seq)
            for group, accesses in enumerate(writes):
                self.forward.write(group, accesses)
            del step.granted[seq]
            self.stats = None  # The step may or may not count.

    def _first_grant(self, seq: Seq, start: int, granted: Granted) -> None:
        if seq.begins_anywhere:
            self.starts.begin_anywhere(seq, start)
            self.conversations.arrived(seq)
            return
        if seq.hit is None:
            rivals = [
                s for s in self.live.values() if s is not seq and (s.remaining or s in granted)
            ]
            local = self.transfers.local_hit(seq, start)
            self.starts.begin(seq, local, rivals, owed=local == start and not seq.found_no_room)
            self.conversations.arrived(seq)
        if self.config.connector:
            self.transfers.first_grant(seq, start)
            self.starts.skip_to(seq, start)

    def _take_grant(self, seq: Seq, span: range) -> None:
        if span.start != seq.reserved or span.stop > len(seq.tokens):
            raise Violation(
                "CALL-2",
                f"{seq} is granted positions that are not its next",
                request=seq,
                expected=f"a range from {seq.reserved} to at most {len(seq.tokens)}",
                found=span,
            )
        seq.reserved, seq.computed_most = span.stop, max(seq.computed_most, span.stop)
        seq.was_granted, seq.position_when_granted = True, seq.position
        self.model.reserved(seq, span)

    def _computed(self, seq: Seq, span: range) -> None:
        seq.last_start, seq.position, seq.suspended = span.start, span.stop, False
        if self.stats:
            self.stats.computed(seq, span, is_first=seq.first_step is None)
        seq.first_step = seq.first_step or self.forward.step
        if not seq.drafts:
            self.model.computed(seq)
        self.conversations.computed(seq)

    def _requeue(self, seq: Seq) -> None:
        self.model.released(seq, "preempted")
        seq.requeue()

    def _check_progress(self, wanted: Mapping[Seq, int], granted: Granted) -> None:
        waiting = [
            s for s in wanted if s not in granted and not self.connector.is_busy_with(s.name)
        ]
        if waiting and not self.model.budget.fits(self.holders()):
            self.model.ran_short()
            for seq in waiting:
                seq.found_no_room = True
        self._fruitless_steps = self._fruitless_steps + 1 if waiting and not granted else 0
        if self._fruitless_steps >= PATIENCE:
            self._refused(f"nothing is granted to {', '.join(map(str, waiting))}"[:200])

    def _refused(self, what: str, *newcomers: Seq) -> None:
        judge_refusal(self.backend, self.model, [*self.holders(), *newcomers], what)
        self._check_nothing_counted("STAT-2")

    def _check_nothing_counted(self, clause: str) -> None:
        if self.stats and not any(seq.reserved > seq.position for seq in self.live.values()):
            self.stats.check((), clause)
