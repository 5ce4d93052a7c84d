"""The serving engine's part: admission, the steps, and release. Operations are made of these."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kvconform.driver import events
from kvconform.driver.backend import Backend
from kvconform.driver.config import Config, Subject
from kvconform.driver.connector import ScriptedConnector
from kvconform.driver.draft_model import DraftModel
from kvconform.driver.errors import Violation
from kvconform.driver.forward import Forward
from kvconform.driver.listing import fingerprints_in
from kvconform.driver.state import Access, Grants, Listed, PendingStep, Seq, State
from kvconform.driver.store import Store
from kvconform.driver.transfers import Transfers
from kvconform.driver.validation import malformed
from kvconform.protocol import Admission, Capability, Copy, Reason, Request, Stats, Usage

MOST_IDLE_STEPS = 3
"""How many steps in a row may grant nothing to requests that fit."""
_LONGEST_LIST = 256
"""A longer list of cached pages takes too long to read after every call."""
_NO_COUNTS = Stats()


class Driver(State):
    def __init__(
        self, subject: Subject, config: Config, folder: Path | None, draft_model: DraftModel
    ) -> None:
        """`folder` is for a disk tier or a store."""
        connector = ScriptedConnector(config.replicas, config.transfer_timeout)
        self.setup = config.setup(subject, connector, folder)
        self.backend = Backend(subject, self.setup)
        super().__init__(config, subject.declaration, self.backend.layout, connector)
        self.draft_model = draft_model
        self.forward = Forward(self, self.backend, draft_model)
        self.transfers = Transfers(self, self.forward)
        self.store = Store(self, self.backend, folder)
        self.counted: Counter[str] = Counter()
        """The statistics since a `stats` operation last took them."""
        self.is_closed = False
        self._fruitless_steps = 0
        self._polled_after = 0

    def follow_evictions(self) -> None:
        """From here on, have `poll` read the usage and, if it can, the list of cached pages."""
        self.polls = self.settings.reuse
        # A connector that is the subject moves pages at times that the suite does not know.
        is_untimed = self.tests_connector
        # The oracle follows one size of page, by the target model's fingerprints.
        has_other_pages = self.config.has_uneven_groups or self.config.has_draft_model
        lists_pages = Capability.CACHED_PAGES in self.capabilities
        self.asks_for_list = lists_pages and not (is_untimed or has_other_pages)

    def admit(self, request: Request) -> None:
        seq = Seq(request, self.weights_of(request.scope))
        answer = self.backend.call("admit", request)
        self.store.follow()
        if answer is Admission.REFUSED:
            self._denied(f"{seq} is refused", seq)
            self.usage()
            return
        seq.is_looked_up_unseen = self.config.store
        self.live[seq.name] = seq
        self.admitted.append(seq)
        self.emit(events.Admitted(seq))
        if answer is not Admission.QUEUED and not seq.is_looked_up_unseen:
            self._start(seq, self._local_hit(seq, answer))

    def reserve(self, wanted: Mapping[str, int]) -> None:
        live = [self.live[name] for name in wanted if name in self.live]
        seqs = [seq for seq in live if seq.remaining]
        loads_before = set(self.connector.loads)
        writes = {seq: self._pending_writes(seq) for step in self.pending for seq in step.granted}
        answer = self.backend.reserve({s.name: min(wanted[s.name], s.remaining) for s in seqs})
        self.store.follow()
        self._follow_cancellations()
        named = {*answer.granted, *answer.preempted, *answer.suspended, *answer.skipped}
        if strays := named - self.live.keys():
            raise malformed("reserve", "live requests", sorted(strays))
        if victims := [self.live[name] for name in (*answer.preempted, *answer.suspended)]:
            self.emit(events.Displacing(victims))
        for seq in (self.live[name] for name in answer.preempted):
            self._denied(f"{seq} is preempted")
            self._abandon(seq, writes.get(seq, ()))
            self._requeue(seq, has_wrong_kv=False)
        for seq in (self.live[name] for name in answer.suspended):
            self._denied(f"{seq} is swapped out")
            self.note_suspension(seq)
        granted = {self.live[name]: span for name, span in answer.granted.items()}
        loads = [span for name, span in self.connector.loads.items() if name not in loads_before]
        self.emit(events.Scheduled(granted, loads, _before_a_copy(granted, answer.copies)))
        # Those that already run go first, so that a hit is judged with their allocations known.
        for seq in sorted(granted, key=lambda seq: seq.hit is None):
            if not seq.was_granted:
                self._first_grant(seq, granted)
            elif seq.name in answer.skipped:
                self._skip_ahead(seq, granted[seq].start)
            self._take_grant(seq, granted[seq])
        self.pending.append(PendingStep(granted, list(answer.copies)))
        self.notices += answer.notices
        waiting = [s for s in seqs if s not in granted and not self.connector.is_busy_with(s.name)]
        self.emit(events.Reserved(waiting))
        is_fruitless = waiting and not (granted or self.is_transferring)
        self._fruitless_steps = self._fruitless_steps + 1 if is_fruitless else 0
        if self._fruitless_steps >= MOST_IDLE_STEPS:
            self._denied(f"nothing is granted to {', '.join(map(str, waiting))}"[:200])
        self.poll()

    def run(self) -> None:
        """Run the oldest step that is reserved, and report it."""
        granted, copies = self.pending.popleft()
        self.step += 1
        tainted = [] if self.config.books_only else self._run_model(granted, copies)
        failed = [self.live[name] for name in self.connector.failed if name in self.live]
        self.backend.call("computed", {seq.name: span for seq, span in granted.items()})
        self.ended_in_step.clear()
        failed += self._take_cancellations()
        self.store.end_step(was_empty=not granted)
        # A manager may look these up again before it commits the rest of the step.
        restarted = dict.fromkeys(tainted + failed)
        for seq in restarted:
            self._requeue(seq, has_wrong_kv=True)
        for seq, span in granted.items():
            if seq not in restarted:
                seq.last_start, seq.position, seq.suspended = span.start, span.stop, False
                seq.shares_last_block = False
                is_first = seq.first_step is None
                if is_first:
                    seq.first_step = self.step
                self.emit(events.Computed(seq, span, is_first))
        self.leaving = {n: seq for n, seq in self.leaving.items() if self.connector.is_busy_with(n)}
        self.count(granted)
        if self.config.has_events and Capability.PROBE not in self.capabilities:
            self.emit(events.Announced(self.backend.call("take_events"), after_probe=False))
        self.poll()

    def release(self, seq: Seq, reason: Reason) -> None:
        if self.pending and seq in self.pending[0].granted:
            self._abandon(seq, self._pending_writes(seq))
            self.ended_in_step.append(seq)
        self.backend.call("release", seq.name, reason)
        self.store.follow()
        seq.keep_drafts()
        del self.live[seq.name]
        self._fruitless_steps = 0  # Those who wait may fit only now.
        self.connector.questions.pop(seq.name, None)
        if self.connector.is_busy_with(seq.name):
            self.leaving[seq.name] = seq
        self.emit(events.Released(seq, reason))
        self.count()

    def set_time(self, seconds: int) -> None:
        self.connector.now = seconds
        if (
            Capability.CLOCK in self.capabilities
            or Capability.RETENTION_RANGES in self.capabilities
        ):
            self.backend.call("set_time", seconds)
        self._follow_cancellations()

    def note_suspension(self, seq: Seq) -> None:
        seq.suspended = True
        self.emit(events.Suspended(seq))

    def fork(self, parent: Seq, name: str) -> None:
        child = parent.fork(name)
        if not self.backend.call("fork", parent.name, name):
            if not any(usage.cached for usage in self.usage()):  # A fork need not evict.
                self._denied(f"{parent} cannot fork", child)
            return
        self.live[name] = child
        self.admitted.append(child)
        parent.shares_last_block = child.shares_last_block = True
        self.emit(events.Forked(parent, child))

    def update_weights(self, lora_id: int | None) -> bool:
        model = f"{self.config.model}, update {self.updates.total() + 1}"
        if not self.backend.call("update_weights", model, lora_id):
            if not (self.holders() or self.is_transferring):
                raise Violation("WEIGHT-2", "new weights are refused, although no page is in use")
            return False
        self.updates[lora_id] += 1
        self.transfers.outdate()
        for seq in self.live.values():
            self._requeue(seq, has_wrong_kv=True)
            seq.use_weights(self.weights_of(seq.scope))
        self.emit(events.Emptied(lora_id))
        return True

    def usage(self) -> Sequence[Usage]:
        usages = self.backend.usage()
        self.emit(events.Measured(usages, step=None, pages_read={}))
        return usages

    def poll(self) -> None:
        """Read the usage and the list of cached pages, if a call may have changed them."""
        if self.polls and not self.is_closed and self._polled_after != self.backend.changes:
            before, self.polled = self.polled, list(self.backend.usage())
            self._polled_after = self.backend.changes
            self.emit(events.Polled(before, self.polled))
            self.listed = self._read_list()
            if self.listed is not None:
                self.emit(events.Listing(self.listed, self.polled))

    def count(self, seqs: Collection[Seq] = (), *, after_probe: bool = False) -> None:
        """Read the statistics, unless a step is pending, whose counts may or may not be in them."""
        if self.keeps_stats and not any(step.granted for step in self.pending):
            if (new := self.backend.call("take_stats")) != _NO_COUNTS:
                self.counted.update(vars(new))
            totals = {seq: self.backend.call("request_stats", seq.name) for seq in seqs}
            self.emit(events.Counted(new, totals, after_probe))

    def pages(self, seq: Seq, group: int = 0) -> list[int]:
        """The page of each block that the request reads."""
        pages: list[int] = []
        size = self.block // self.pages_per_block[group]
        for span in self.rules[group].reads(seq.position, seq.hit or 0):
            boundaries = range(size - span.start % size, len(span), size)
            slots = self.backend.slots(seq.name, group, span)[[0, *boundaries]]
            pages += (slots // self.page_widths[group]).tolist()
        return pages

    def _follow_cancellations(self) -> None:
        for seq in self._take_cancellations():
            self._requeue(seq, has_wrong_kv=True)

    def _take_cancellations(self) -> list[Seq]:
        """Returns the live requests whose load the manager has just given up."""
        cancelled, self.connector.cancelled = self.connector.cancelled, {}
        for name, age in cancelled.items():
            if age is not None:
                self.emit(events.Cancelled(name, age))
        seqs = [self.live[name] for name in cancelled if name in self.live]
        self.transfers.forget(seqs)
        return seqs

    def _read_list(self) -> Listed | None:
        """Read the list of cached pages, unless a step is pending. Pages under a load are left out.

        A page that a step or a load has yet to write may be listed with its old contents.
        """
        if not self.asks_for_list or self.pending:
            return None
        pages = self.backend.call("cached_pages")
        self.asks_for_list = len(pages) <= _LONGEST_LIST
        unwritten = self.transfers.pages_being_loaded()
        return fingerprints_in(pages, self.backend, self.forward.memory, unwritten)

    def _run_model(self, granted: Grants, copies: Sequence[Copy]) -> list[Seq]:
        """Returns the requests whose step has built on a failed load."""
        names = {seq.name for seq in granted}
        between_passes = [copy for copy in copies if copy.after in names]
        self.forward.copy([copy for copy in copies if copy.after not in names])
        failed_pages = self.store.start_step()
        tainted = self.transfers.before_step(granted) if self.config.connector else []
        tainted += self.transfers.built_on(failed_pages, granted) if failed_pages else []
        running = [
            seq
            for seq in self.live.values()
            if seq not in tainted and (seq in granted or seq.is_readable)
        ]
        if between_passes:
            pages_read = self.forward.run_in_turn(running, granted, between_passes)
        else:
            pages_read = self.forward.run(running, granted)
        self.emit(events.Measured(self.backend.usage(), granted, pages_read))
        self.emit(events.Stepped())
        return tainted

    def _local_hit(self, seq: Seq, told: int) -> int:
        """The hit in the manager's own cache. The `told` hit may include the connector's tokens."""
        offered = self.connector.offered(seq.name)
        return offered.start if offered else told

    def _start(self, seq: Seq, hit: int, rivals: Sequence[Seq] = ()) -> None:
        self._require_a_token(seq, hit)
        self.emit(events.LookedUp(seq, hit, rivals))
        seq.start_at(hit)

    def _first_grant(self, seq: Seq, granted: Grants) -> None:
        start = granted[seq].start
        if seq.is_looked_up_unseen:
            self._require_a_token(seq, start)
            self._start(seq, 0)
            seq.local_hit = start
        elif seq.hit is None:
            others = (other for other in self.live.values() if other is not seq)
            rivals = [other for other in others if other.remaining or other in granted]
            self._start(seq, self._local_hit(seq, start), rivals)
        if seq.is_looked_up_unseen or self.config.connector:
            self.emit(events.Skipping(seq, start))
            seq.hit = seq.position = seq.reserved = start
        if self.config.connector and not seq.is_looked_up_unseen:
            self.transfers.first_grant(seq)

    def _skip_ahead(self, seq: Seq, start: int) -> None:
        if start > seq.reserved == seq.position:  # Otherwise `_take_grant` judges the grant.
            self._require_a_token(seq, start)
            self.emit(events.SkippingAhead(seq, start))
            seq.position = seq.reserved = seq.last_start = start
            seq.shares_last_block = True

    @staticmethod
    def _require_a_token(seq: Seq, hit: int) -> None:
        if hit >= len(seq.tokens):
            raise Violation(
                "REUSE-2",
                f"{seq} is left with nothing to compute",
                request=seq,
                expected=f"a hit of at most {len(seq.tokens) - 1}",
                found=f"a hit of {hit}",
            )

    def _take_grant(self, seq: Seq, span: range) -> None:
        if not span or span.start != seq.reserved or span.stop > len(seq.tokens):
            raise Violation(
                "CALL-2",
                f"{seq} is granted positions that are not its next",
                request=seq,
                expected=f"a range from {seq.reserved} to at most {len(seq.tokens)}",
                found=span,
            )
        seq.reserved, seq.most_granted = span.stop, max(seq.most_granted, span.stop)
        seq.position_when_granted = seq.position
        self.emit(events.Granted(seq, span))

    def _pending_writes(self, seq: Seq) -> list[list[Access]]:
        """By group, what the request's pending step writes, whatever becomes of the request."""
        span = self.pending[0].granted[seq]
        return [self.forward.plan(seq, group, span).written for group in range(len(self.rules))]

    def _abandon(self, seq: Seq, writes: Sequence[list[Access]]) -> None:
        """Take the request out of its pending step, if it has one. Its writes still take place."""
        if writes:
            step = self.pending[0]
            self.store.start_step()
            self.forward.copy([copy for copy in step.copies if copy.after is None])
            step.copies[:] = [copy for copy in step.copies if copy.after is not None]
            self.transfers.load_if_due(seq)
            for group, accesses in enumerate(writes):
                self.forward.write(group, accesses)
            del step.granted[seq]
            self.emit(events.Abandoned())

    def _requeue(self, seq: Seq, *, has_wrong_kv: bool) -> None:
        self.emit(events.Requeueing(seq, has_wrong_kv))
        seq.queue(unseen=has_wrong_kv or self.config.store)

    def _denied(self, what: str, newcomer: Seq | None = None) -> None:
        self.emit(events.Denied(what, self.backend.usage(), newcomer))
        self.count()


def _before_a_copy(granted: Grants, copies: Sequence[Copy]) -> list[Seq]:
    """The requests whose pass runs before one of the step's copies."""
    names = {copy.after for copy in copies}
    seqs = list(granted)
    while seqs and seqs[-1].name not in names:
        seqs.pop()
    return seqs
