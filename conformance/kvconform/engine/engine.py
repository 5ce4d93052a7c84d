"""The serving engine's part: the few operations from which every case is made, each one checked."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

from kvconform.engine.accounts import checked_usage, judge_refusal
from kvconform.engine.backend import Backend, require_form
from kvconform.engine.config import Config, Settings
from kvconform.engine.connector import ScriptedConnector
from kvconform.engine.errors import Violation
from kvconform.engine.forward import Forward
from kvconform.engine.memory import BackendMemory, Memory, SuiteMemory
from kvconform.engine.mirror import Mirror
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.model.conversations import ConversationModel
from kvconform.engine.model.hits import Lookup
from kvconform.engine.rules import Rule
from kvconform.engine.sequence import Prompt, Seq
from kvconform.engine.statistics import StatsAudit
from kvconform.engine.subject import Subject
from kvconform.protocol import Admission, Capability, Copy, Notice, Reason, Request, Setup, Usage

Probe = tuple[Prompt, int]

PATIENCE = 3
"""How many steps in a row may grant nothing to requests that fit."""


class Engine:
    def __init__(self, subject: Subject, config: Config) -> None:
        self.subject, self.config = subject, config
        self.capabilities = declared = subject.declaration.capabilities
        self.connector = ScriptedConnector()
        connector = self.connector if config.connector else None
        llm_args, options = deepcopy(config.llm_args), dict(subject.options)
        setup = Setup(llm_args, config.layers, options, subject.device, connector)
        self.backend = Backend(subject.implementation, declared, setup)
        self.layout = self.backend.layout
        self.rules = [Rule.of(config.layers[group.layers[0]]) for group in self.layout.groups]
        self.settings = Settings.of(config, declared, self.layout.traits)
        self.model = CacheModel(self.settings, self.layout, self.rules)
        memory: Memory = (
            BackendMemory(self.backend, config.layers)
            if Capability.TENSORS in declared
            else SuiteMemory(self.backend)
        )
        self.forward = Forward(self.backend, self.rules, memory)
        self.conversations = ConversationModel(self.model)
        counts = Capability.STATS in declared and not config.connector
        self.stats = StatsAudit(self.backend, self.model) if counts else None
        announces = config.setting("event_buffer_max_size")
        self.mirror = Mirror(self.backend, self.rules) if announces else None
        self.notices: list[Notice] = []
        self.live: dict[str, Seq] = {}
        self.admitted: list[Seq] = []
        self._loads: dict[Seq, range] = {}
        self._unannounced: set[Seq] = set()
        self._fruitless_steps = 0
        self._last_probe: Probe | None = None
        self._copies: Sequence[Copy] = ()

    def submit(self, request: Request) -> Seq | None:
        """Offer a request to the manager. `None` if it is refused."""
        seq, probed, self._last_probe = Seq(request), self._last_probe, None
        answer = self.backend.admit(request)
        if answer is Admission.REFUSED:
            self._refused([*self.live.values(), seq], f"{seq} is refused")
            self.usage()
            return None
        self.live[seq.name] = seq
        self.admitted.append(seq)
        if isinstance(answer, int):
            self.conversations.arrived(seq)
        else:
            self._unannounced.add(seq)
        if isinstance(answer, int) and not self.config.connector:
            self._start(seq, answer, alone=True, probed=probed)
        else:
            self._last_probe = probed
        return seq

    def append(self, sampled: Mapping[Seq, int]) -> None:
        self.backend.call("append", {seq.name: token for seq, token in sampled.items()})
        for seq, token in sampled.items():
            seq.append(token)

    def step(self, wanted: Mapping[Seq, int]) -> dict[Seq, range]:
        """Reserve, run and report one step. Returns what was granted."""
        granted = self.reserve(wanted)
        self.run(granted)
        return granted

    def reserve(self, wanted: Mapping[Seq, int]) -> dict[Seq, range]:
        probed, self._last_probe = self._last_probe, None
        reservation = self.backend.reserve({seq.name: count for seq, count in wanted.items()})
        named = [*reservation.granted, *reservation.preempted]
        require_form(all(name in self.live for name in named), "reserve", "live requests", named)
        self._copies = reservation.copies
        for name in reservation.preempted:
            self._refused(list(self.live.values()), f"{name} is preempted")
            self.model.released(self.live[name], "preempted")
            self.conversations.cancelled(self.live[name])
            self._unannounced.add(self.live[name])
            self.live[name].requeue()
        granted = {self.live[name]: span for name, span in reservation.granted.items()}
        for seq, span in granted.items():
            if seq.hit is None and len(granted) > 1:
                self.model.foresee(seq, span)
        # Those that already run go first, so that a hit is judged with their allocations known.
        for seq, span in sorted(granted.items(), key=lambda item: item[0].hit is None):
            if seq.hit is None:
                alone = len(granted) == 1 and not any(s.remaining for s in self._others(seq))
                self._start(seq, span.start, alone=alone, probed=probed)
            self._accept(seq, span)
        self._check_progress(wanted, granted)
        self.notices += reservation.notices
        self._check_notices()
        return granted

    def run(self, granted: Mapping[Seq, range]) -> None:
        self.forward.step += 1
        self.forward.memory.apply(self._copies)
        for seq, span in granted.items():
            if self.config.connector:
                self.connector.check_block_size(self.layout.tokens_per_block)
                self.connector.check_tables(self.forward, self.rules, seq, span)
            if loaded := self._loads.pop(seq, None):
                self.connector.load(self.forward, self.rules, seq, loaded)
        running = [s for s in self.live.values() if s in granted or s.first_step is not None]
        self.usage(least=self.forward.run(running, granted))
        self.backend.call("computed", {seq.name: span for seq, span in granted.items()})
        for seq, span in granted.items():
            seq.last_start, seq.position = span.start, span.stop
            if self.stats:
                self.stats.computed(seq, span, is_first=seq.first_step is None)
            seq.first_step = seq.first_step or self.forward.step
            self.model.computed(seq)
            self.conversations.computed(seq)
        if self.stats:
            self.stats.check(granted, None if granted else "STAT-2")

    def revert(self, granted: Mapping[Seq, range]) -> None:
        """Give a reservation back instead of running it."""
        self.forward.memory.apply(self._copies)
        self.backend.call("revert", {seq.name: span for seq, span in granted.items()})
        for seq, span in granted.items():
            seq.reserved = span.start
        self.usage()
        if self.stats:
            self.stats.check(granted, "STAT-2")

    def release(self, seq: Seq, reason: Reason) -> None:
        self._last_probe = None
        self.backend.call("release", seq.name, reason)
        del self.live[seq.name]
        self.model.released(seq, reason)
        self.conversations.cancelled(seq)
        self._check_nothing_counted("STAT-2")

    def look_up(self, prompt: Prompt) -> int:
        """Probe the manager."""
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
        lookup = Lookup(self.model, self.conversations, "a probe", prompt)
        lookup.check_allowed(matched, self.admitted)
        lookup.check_owed(matched)
        if self.mirror:
            self.mirror.check(prompt, matched)
        self._last_probe = prompt, matched
        return matched

    def close_conversation(self, conversation: str) -> None:
        self._last_probe = None
        self.backend.call("close_conversation", conversation)
        self.conversations.closed(conversation)

    def usage(self, least: Mapping[int, int] | None = None) -> Sequence[Usage]:
        return checked_usage(self.backend, self.model, self.live.values(), least or {})

    def _others(self, seq: Seq) -> list[Seq]:
        return [other for other in self.live.values() if other is not seq]

    def _start(self, seq: Seq, hit: int, *, alone: bool, probed: Probe | None) -> None:
        """Judge a request's hit. Unless it is `alone`, others may have evicted just before it."""
        if hit >= len(seq.tokens):
            raise Violation(
                "REUSE-2",
                f"{seq} is left with nothing to compute",
                request=seq,
                expected=f"a hit of at most {len(seq.tokens) - 1}",
                found=f"a hit of {hit}",
            )
        local = self.connector.split_hit(seq, hit) if self.config.connector else hit
        prompt = Prompt(seq.tokens[:-1], seq.scope, seq.media)
        if alone and local == hit and probed and probed[0] == prompt and probed[1] != hit:
            raise Violation(
                "PROBE-1",
                f"{seq}'s hit is not what a probe said just before",
                request=seq,
                expected=f"a hit of {probed[1]}",
                found=f"a hit of {hit}",
            )
        lookup = Lookup(self.model, self.conversations, seq.name, prompt)
        lookup.check_allowed(local, self.admitted)
        if local == hit and (alone or self.model.budget.is_ample_for(self.live.values())):
            lookup.check_owed(hit)
        seq.start_at(hit)
        self._loads[seq] = range(local, hit)
        self.model.started(seq, local)
        if seq in self._unannounced:
            self._unannounced.remove(seq)
            self.conversations.arrived(seq)

    def _accept(self, seq: Seq, span: range) -> None:
        if span.start != seq.reserved or span.stop > len(seq.tokens):
            raise Violation(
                "CALL-2",
                f"{seq} is granted positions that are not its next",
                request=seq,
                expected=f"a range from {seq.reserved} to at most {len(seq.tokens)}",
                found=span,
            )
        seq.reserved, seq.computed_most = span.stop, max(seq.computed_most, span.stop)
        self.model.reserved(seq, span)

    def _check_progress(self, wanted: Mapping[Seq, int], granted: Mapping[Seq, range]) -> None:
        live = list(self.live.values())
        if any(seq not in granted for seq in wanted) and not self.model.budget.fits(live):
            self.model.ran_short()
        self._fruitless_steps = self._fruitless_steps + 1 if wanted and not granted else 0
        if self._fruitless_steps >= PATIENCE:
            self._refused(live, f"nothing is granted to {', '.join(map(str, wanted))}"[:200])

    def _refused(self, live: Sequence[Seq], what: str) -> None:
        judge_refusal(self.backend, self.model, live, what)
        self._check_nothing_counted("STAT-2")

    def _check_nothing_counted(self, clause: str) -> None:
        if self.stats and not any(seq.reserved > seq.position for seq in self.live.values()):
            self.stats.check((), clause)

    def _check_notices(self) -> None:
        warnings = [notice.message for notice in self.notices if notice.topic == "overlap"]
        overlaps = self.conversations.overlaps
        named = zip(overlaps, warnings, strict=False)
        if len(warnings) != len(overlaps) or any(
            str(s.request.conversation) not in w for s, w in named
        ):
            raise Violation(
                "CONV-4",
                "overlapping turns and warnings do not match",
                expected=f"one that names the conversation for each of {overlaps}, and no other",
                found=warnings,
            )
