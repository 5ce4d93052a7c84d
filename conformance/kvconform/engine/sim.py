"""The vocabulary in which cases are written."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kvconform.engine import fingerprint
from kvconform.engine.config import Config
from kvconform.engine.engine import PATIENCE, Engine
from kvconform.engine.errors import Refused, Violation
from kvconform.engine.rules import blocks_for
from kvconform.engine.sequence import Prompt, Seq
from kvconform.engine.subject import Subject
from kvconform.engine.timeline import timeline
from kvconform.protocol import Capability, Media, Request, Scope
from kvconform.results import Finding

VOCABULARY = 262_147
"""A prime, about as large as the largest vocabularies in use."""
_STRANGE_TOKENS = 2**29
"""Fillers count up from here. Consecutive ids keep a scenario file short."""


class Sim(Engine):
    def __init__(
        self,
        subject: Subject,
        config: Config,
        *,
        chunk: int | None = None,
        folder: Path | None = None,
    ) -> None:
        with ExitStack() as cleanup:
            if folder is None and (config.store or config.setting("disk_cache_size")):
                folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="kvconform-")))
            try:
                super().__init__(subject, config, folder)
            except Violation as violation:
                violation.scenario = self.recording.scenario(0)
                raise
            self._cleanup = cleanup.pop_all()
        self._folder = folder
        self.block = config.block
        self.chunk = chunk
        """How many prompt tokens a step asks for. `None` means all."""
        self.advisories: list[Finding] = []
        self._drawn = 0

    def __enter__(self) -> "Sim":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Audit a case that ran to its end. Close the manager whatever happened."""
        steps_before_audit = len(self.recording)
        with self._cleanup:
            try:
                if not error:
                    self.audit()
                    self.backend.call("close")
            except Violation as violation:
                error = violation
                raise
            finally:
                if isinstance(error, Violation) and error.scenario is None:
                    error.scenario = self.recording.scenario(steps_before_audit)
                    error.timeline = timeline(self.forward, self.layout)
                if error:
                    with suppress(Violation):  # What went wrong first is the finding.
                        self.backend.call("close")

    def sibling(self, **changes: Any) -> "Sim":
        """Another manager on the same folder, with these changes to the configuration."""
        config = replace(self.config, **changes)
        return Sim(self.subject, config, chunk=self.chunk, folder=self._folder)

    @property
    def admitted(self) -> list[Seq]:
        return self.starts.admitted

    @property
    def pool_blocks(self) -> int:
        """The length, in blocks, of the longest request that surely fits."""
        return self.model.budget.room - self.settings.traits.spare_pages

    def tokens(self, count: int = 0, *, blocks: int = 0) -> list[int]:
        """New tokens. No id comes twice until the whole vocabulary has been used."""
        seed = fingerprint.digest(self.subject.seed)
        stride, offset = 1 + seed % (VOCABULARY - 1), (seed >> 32) % VOCABULARY
        first, self._drawn = self._drawn, self._drawn + count + blocks * self.block
        drawn: list[int] = ((offset + stride * np.arange(first, self._drawn)) % VOCABULARY).tolist()
        return drawn

    def admit(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        """`details` are further fields of the `Request`."""
        if (seq := self.submit(Request(name, list(tokens), **details))) is None:
            raise Refused(f"{name} was refused: the pool is too small")
        return seq

    def try_advance(self, *seqs: Seq, count: int | None = None) -> bool:
        """Compute `count` more tokens of each request, or all. False if the manager gives up."""
        origins = {seq: seq.position for seq in seqs if seq.was_granted}
        furthest, stalls = self._total_progress(), 0
        while stalls <= PATIENCE:
            wanted = {}
            for seq in seqs:
                origin = origins.setdefault(seq, seq.hit or 0) if seq.was_granted else seq.reserved
                left = min(seq.remaining, origin + count - seq.reserved if count else seq.remaining)
                if left > 0:
                    wanted[seq] = min(left, self.chunk or left)
            if not wanted:
                return True
            self.step(wanted)
            # A manager that preempts may grant the same positions for ever.
            reached = self._total_progress()
            furthest, stalls = max(furthest, reached), 0 if reached > furthest else stalls + 1
        return False

    def _total_progress(self) -> int:
        return sum(seq.position for seq in self.live.values())

    def advance(self, *seqs: Seq, count: int | None = None) -> None:
        if not self.try_advance(*seqs, count=count):
            raise Refused(f"no room for {', '.join(map(str, seqs))}: the pool is too small")

    def prefill(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        seq = self.admit(name, tokens, **details)
        self.advance(seq)
        return seq

    def try_prefill(self, name: str, tokens: Sequence[int], **details: Any) -> Seq | None:
        """As `prefill`. A request for which there is no room is withdrawn."""
        seq = self.submit(Request(name, list(tokens), **details))
        if seq and not self.try_advance(seq):
            self.abort(seq)
            return None
        return seq

    def sample(self, *seqs: Seq) -> None:
        """Give each request a new token, which has no KV yet."""
        self.append(dict(zip(seqs, self.tokens(len(seqs)), strict=True)))

    def decode(self, *seqs: Seq, steps: int = 1) -> None:
        for _ in range(steps):
            self.sample(*seqs)
            self.advance(*seqs)

    def idle(self) -> None:
        """Two empty steps: one in which the manager hears of transfers, and one to act on it."""
        self.step({})
        self.step({})

    def finish(self, *seqs: Seq | None) -> None:
        """Here and in `abort`, `None` is a request that found no room, and is passed over."""
        for seq in filter(None, seqs):
            self.release(seq, "finished")

    def abort(self, *seqs: Seq | None) -> None:
        for seq in filter(None, seqs):
            self.release(seq, "aborted")

    def preempt(self, seq: Seq) -> Request:
        """Take a request's pages away. Returns the request with which it comes back."""
        self.release(seq, "preempted")
        return replace(seq.request, tokens=list(seq.tokens))

    def resume(self, request: Request) -> Seq:
        details = {key: value for key, value in vars(request).items() if key != "id"}
        return self.prefill(request.id, **details)

    def serve(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        """Prefill a request and finish it."""
        seq = self.prefill(name, tokens, **details)
        self.finish(seq)
        return seq

    def probe(
        self, tokens: Sequence[int], scope: Scope | None = None, media: Sequence[Media] = ()
    ) -> int:
        return self.look_up(Prompt(list(tokens), scope or Scope(), media))

    def visit(self, name: str, tokens: Sequence[int], **details: Any) -> int:
        """Learn a prompt's hit and withdraw it, computing as little as the manager allows."""
        if Capability.PROBE in self.capabilities:
            self.probe(tokens[:-1], details.get("scope"), details.get("media", ()))
        seq = self.admit(name, tokens, **details)
        if seq.hit is None:
            self.advance(seq, count=1)
        self.abort(seq)
        return seq.hit or 0

    def pages(self, seq: Seq, group: int = 0) -> list[int]:
        """The page of each block that the request reads."""
        return [
            int(slot) // self.forward.page_width(group)
            for span in self.rules[group].reads(seq.position)
            for slot in self.backend.slots(seq.name, group, span)[
                [0, *range(-span.start % self.block or self.block, len(span), self.block)]
            ]
        ]

    def in_use(self) -> int:
        return sum(usage.in_use for usage in self.usage())

    def stranger(self, blocks: int) -> Seq | None:
        """Prefill a request that shares nothing, in one chunk, if there is room."""
        first = _STRANGE_TOKENS + sum(seq.prompt_length for seq in self.admitted)
        longest = self.config.llm_args["max_seq_len"] - 1  # Its first output counts too.
        tokens = range(first, first + min(blocks * self.block, longest))
        chunk, self.chunk = self.chunk, None
        seq = self.try_prefill(f"stranger-{len(self.admitted)}", tokens)
        self.chunk = chunk
        return seq

    def leave_room_for(self, blocks: int) -> None:
        """Take all of the pool but this many blocks, then give it back."""
        self.abort(self.stranger(self.pool_blocks - blocks))

    def crowd(self) -> list[Seq]:
        """Admit requests of one block until there is no room for another."""
        strangers: list[Seq] = []
        limit = sum(pool.pages for pool in self.layout.pools)
        while len(strangers) <= limit and (seq := self.stranger(1)):
            strangers.append(seq)
        return strangers

    def overwrite_idle_memory(self) -> None:
        """A freed page still holds the right fingerprint. This shows who still reads one."""
        states = Counter(
            g.pool for g, r in zip(self.layout.groups, self.rules, strict=True) if r.is_state
        )
        paged = Counter(group.pool for group in self.layout.groups) - states
        idle = [usage.free + usage.cached for usage in self.usage()]
        blocks = min(((idle[p] - 2 * states[p]) // n for p, n in paged.items()), default=min(idle))
        blocks -= self.settings.traits.spare_pages
        while blocks > 0 and not (seq := self.stranger(blocks)):
            blocks -= blocks_for(blocks, 8)
        if blocks > 0 and seq:
            self.abort(seq)

    def audit(self) -> None:
        """How every case ends: see the chapter on pages."""
        while self.steps_ahead:
            self.run()
        for seq in self.live.values():
            if seq.drafts:
                self.accept(seq, 0)
        if self.holders():
            self.overwrite_idle_memory()
        self.abort(*self.live.values())
        self._end_transfers()
        self.usage()
        with self.blame("PAGE-3", "PAGE-2"):
            self.leave_room_for(0)
        self.usage()

    def _end_transfers(self) -> None:
        if leaving := self.holders():
            for seq in leaving:
                if seq.name in self.connector.loads:
                    self.end_load(seq)
                if seq.name in self.connector.saves:
                    self.transfers.end_save(seq)
            self.idle()

    @contextmanager
    def blame(self, clause: str, *instead_of: str) -> Iterator[None]:
        """Here the case knows a more exact cause for what the engine would call something else."""
        try:
            yield
        except Violation as violation:
            if (finding := violation.finding).clause not in instead_of:
                raise
            raise Violation(clause, finding.message, **finding.details) from violation

    def expect(self, clause: str, holds: object, message: str, **details: object) -> None:
        """End the case if a MUST does not hold. Note a SHOULD that does not, and go on."""
        if not holds:
            Violation(clause, message, **details).raise_or_note(self.advisories)

    def expect_equal(self, clause: str, what: str, found: object, expected: object) -> None:
        message = f"{what} is not as the clause says"
        self.expect(clause, found == expected, message, expected=expected, found=found)

    def expect_hit(self, clause: str, seq: Seq, least: int, most: int | None = None) -> None:
        most = least if most is None else most
        self.expect(
            clause,
            least <= (seq.hit or 0) <= most,
            f"{seq} reuses the wrong number of tokens",
            request=f"{seq}, with {seq.prompt_length} tokens in blocks of {self.block}",
            expected=f"a hit of {least}" + (f" to {most}" if most > least else ""),
            found=f"a hit of {seq.hit}",
        )
