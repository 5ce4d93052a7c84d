"""One manager under every check, and the vocabulary in which cases are written."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count as count_from
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kvconform.checks import watch
from kvconform.checks.contents import ContentCheck
from kvconform.checks.sizes import violations_of_budget
from kvconform.driver.config import Config
from kvconform.driver.errors import NoRoom, NoVerdict, Violation
from kvconform.driver.fingerprints import digest
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq
from kvconform.ops.base import Measures, Op
from kvconform.ops.cache import Probe, Shutdown
from kvconform.ops.drafts import Accept
from kvconform.ops.requests import RELEASES, Admit, Release
from kvconform.ops.steps import Append, Run, Step, advance
from kvconform.ops.store import Settle
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability, Reason
from kvconform.sim.leaks import name_lost_pages
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.premises import Premise

VOCABULARY = 262_147
"""A prime, about as large as the largest vocabularies in use."""
_FILLER_TOKENS = 2**29
"""Fillers count up from here. Consecutive ids keep a scenario file short."""
_LEAST_FREE_BYTES = 2**20


@contextmanager
def simulating(
    loop: Loop,
    config: Config,
    name: str = "",
    make: "Callable[[Loop, Config, str], Sim] | None" = None,
) -> Iterator["Sim"]:
    """Start a manager, and check it for leaks after the story. It is closed whatever happens."""
    with ExitStack() as cleanup:
        sim = None
        if config.uses_folder and not loop.folder:
            loop.folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="kvconform-")))
        try:
            sim = (make or Sim)(loop, config, name)
            yield sim
            if not sim.driver.is_closed:
                sim.check_for_leaks()
                sim.do(Shutdown())
        except Violation as violation:
            _require_disk_space(loop.folder)
            if violation.is_passed_over(loop.notes) and sim:
                return  # The case may have other managers to try.
            if sim:
                name_lost_pages(violation, sim.driver, sim.contents)
            raise Failure(violation, loop, sim.contents.timeline() if sim else None) from violation
        finally:
            if sim and not sim.driver.is_closed:
                with suppress(Violation):  # What went wrong first is the finding.
                    Shutdown().apply(sim.driver)


def _require_disk_space(folder: Path | None) -> None:
    """Give no verdict on a full disk, as a store or a disk tier then rightly misses or raises."""
    if folder and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise NoVerdict(
            f"The backend cannot be judged on this machine: the disk of {folder.parent} is full."
        )


class Sim:
    def __init__(self, loop: Loop, config: Config, name: str) -> None:
        self.loop, self.subject, self.config, self._name = loop, loop.subject, config, name
        self.driver = driver = loop.start(config, name)
        self.block, self.pool_blocks, self.live = driver.block, driver.pool_blocks, driver.live
        self.spare_pages = driver.layout.traits.spare_pages
        if config.rank_bytes:
            for violation in violations_of_budget(driver.layout, driver.setup):
                violation.raise_or_note(loop.notes)
        self.contents = ContentCheck(driver)
        self.model = watch(driver, self.contents, loop.notes, loop.stores)
        driver.follow_evictions()
        self.entry_tokens = self.model.store.granularity
        """How many tokens an entry of the backend's own store has."""
        self.chunk: int | None = None
        """How many prompt tokens a step asks for. `None` means all."""
        self._drawn = 0

    @contextmanager
    def sibling(self, name: str = "", **changes: Any) -> Iterator["Sim"]:
        """Another manager, with these changes to the configuration, on the same folder if any."""
        if not name:
            self.settle()
        if name or self.loop.folder:
            loop, name = self.loop, name or f"manager-{len(self.loop.drivers) + 1}"
        else:
            loop = Loop(self.subject, self.loop.notes)
        with simulating(loop, replace(self.config, **changes), name) as other:
            other.chunk = self.chunk
            yield other

    def do(self, op: Op) -> Measures:
        return self.loop.do(replace(op, manager=self._name) if self._name else op)

    def try_do(self, op: Op) -> bool:
        """Do the operation if its precondition holds, and return whether it did."""
        if self.loop.unmet_precondition(op):
            return False
        self.do(op)
        return True

    def tokens(self, count: int = 0, *, blocks: int = 0) -> list[int]:
        """New tokens. No id comes twice until the whole vocabulary has been used."""
        seed = digest(self.subject.seed)
        stride, offset = 1 + seed % (VOCABULARY - 1), (seed >> 32) % VOCABULARY
        first, self._drawn = self._drawn, self._drawn + count + blocks * self.block
        return list(((offset + stride * np.arange(first, self._drawn)) % VOCABULARY).tolist())

    def try_admit(self, name: str, tokens: Sequence[int], **details: Any) -> Seq | None:
        """`details` are further fields of `Admit`."""
        self.do(Admit(list(tokens), name, **details))
        return self.live.get(name)

    def admit(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        seq = self.try_admit(name, tokens, **details)
        if seq is None:
            raise NoRoom(f"{name} was refused: the pool is too small")
        return seq

    def advance(self, *seqs: Seq, count: int | None = None) -> None:
        """Compute `count` more tokens of each request, or all."""
        for step in advance(self.driver, seqs, count, self.chunk):
            self.do(step)

    def try_advance(self, *seqs: Seq, count: int | None = None) -> bool:
        with suppress(NoRoom):
            self.advance(*seqs, count=count)
            return True
        return False

    def prefill(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        seq = self.admit(name, tokens, **details)
        self.advance(seq)
        return seq

    def try_prefill(self, name: str, tokens: Sequence[int], **details: Any) -> Seq | None:
        """Admit and prefill a request. If there is no room, withdraw it and return None."""
        seq = self.try_admit(name, tokens, **details)
        if seq and not self.try_advance(seq):
            self.abort(seq)
        return self.live.get(name)

    def serve(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        seq = self.prefill(name, tokens, **details)
        self.finish(seq)
        return seq

    def sample(self, *seqs: Seq) -> None:
        self.do(Append({seq.name: self.tokens(1)[0] for seq in seqs}))

    def decode(self, *seqs: Seq, steps: int = 1) -> None:
        for _ in range(steps):
            self.sample(*seqs)
            self.advance(*seqs)

    def idle(self) -> None:
        """Two empty steps: one in which the manager hears of transfers, and one to act on it."""
        self.do(Step({}))
        self.do(Step({}))

    def settle(self) -> None:
        if self.driver.tests_connector and self.config.store:
            self.do(Settle())

    def release(self, reason: Reason, *seqs: Seq | None, save: bool = False) -> None:
        """Release these requests. `None` stands for one that found no room, and is skipped."""
        op: Any = next(op for op in RELEASES if RELEASES[op] == reason)
        for seq in filter(None, seqs):
            self.do(Release(seq.name, op, save))

    def finish(self, *seqs: Seq | None) -> None:
        self.release("finished", *seqs)

    def abort(self, *seqs: Seq | None) -> None:
        self.release("aborted", *seqs)

    def preempt(self, seq: Seq) -> Seq:
        self.release("preempted", seq)
        return seq

    def resume(self, seq: Seq, **changes: Any) -> Seq:
        """A preempted request comes back, with what it has generated as part of its prompt."""
        kept = {key: value for key, value in vars(seq.request).items() if key != "id"}
        return self.prefill(seq.name, **kept | {"tokens": seq.tokens} | changes)

    def probe(self, tokens: Sequence[int], **details: Any) -> int:
        return (self.do(Probe(list(tokens), **details)) or {})["matched"]

    def visit(self, name: str, tokens: Sequence[int], **details: Any) -> int:
        """Learn a prompt's hit and withdraw it, computing as little as the manager allows."""
        if Capability.PROBE in self.driver.capabilities:
            self.probe(tokens[:-1], **details)
        seq = self.admit(name, tokens, **details)
        if seq.hit is None:
            self.advance(seq, count=1)
        self.abort(seq)
        return seq.hit or 0

    def in_use(self) -> int:
        return sum(usage.in_use for usage in self.driver.usage())

    def filler(self, blocks: int, **details: Any) -> Seq | None:
        """Prefill a request that shares nothing, in one chunk, if there is room."""
        if blocks < 1:
            return None
        admitted, taken = self.driver.admitted, self.live | self.driver.leaving
        first = _FILLER_TOKENS + sum(seq.prompt_length for seq in admitted)
        longest = self.config.llm_args["max_seq_len"] - 1  # Its first output counts too.
        names = (f"filler-{number}" for number in count_from(len(admitted)))
        name = next(name for name in names if name not in taken)
        chunk, self.chunk = self.chunk, None
        tokens = range(first, first + min(blocks * self.block, longest))
        seq = self.try_prefill(name, tokens, **details)
        self.chunk = chunk
        return seq

    def take_all_but(self, blocks: int, **details: Any) -> Seq | None:
        """Prefill a filler that takes all of the pool but this many blocks."""
        unused = self.spare_pages - self._spare_pages_held if blocks else 0
        return self.filler(self.pool_blocks - blocks + unused, **details)

    def leave_room_for(self, blocks: int) -> None:
        """Take all of the pool but this many blocks, then give it back."""
        self.abort(self.take_all_but(blocks))

    def crowd(self) -> list[Seq]:
        """Admit requests of one block until there is no room for another."""
        fillers: list[Seq] = []
        limit = sum(pool.pages for pool in self.driver.layout.pools)
        while len(fillers) <= limit and (seq := self.filler(1)):
            fillers.append(seq)
        return fillers

    def idle_blocks(self) -> int:
        """The length, in blocks, of a request that takes about all that nobody holds."""
        layout, rules = self.driver.layout, self.driver.rules
        states = Counter(g.pool for g, r in zip(layout.groups, rules, strict=True) if r.is_state)
        widths = zip(layout.groups, self.driver.pages_per_block, strict=True)
        paged = Counter(group.pool for group, pages in widths for _ in range(pages)) - states
        idle = [usage.free + usage.cached for usage in self.driver.usage()]
        blocks = min(((idle[p] - 2 * states[p]) // n for p, n in paged.items()), default=min(idle))
        return blocks - self._spare_pages_held

    @cached_property
    def _spare_pages_held(self) -> int:
        """How many of the declared `spare_pages` a request of whole blocks really holds."""
        if not self.spare_pages:
            return 0
        with simulating(Loop(self.subject), replace(self.config, store=False)) as other:
            other._spare_pages_held = self.spare_pages
            other.filler(1)
            return max(0, other.in_use() // sum(other.driver.pages_per_block) - 1)

    def overwrite_idle_memory(self, but: int = 0) -> None:
        """Overwrite the pages that no request holds, except `but` blocks.

        A freed page still holds the right fingerprint, so only this shows who still reads one.
        """
        blocks, seq = self.idle_blocks() - but, None
        while blocks > 0 and not (seq := self.filler(blocks)):
            blocks -= blocks_for(blocks, 8)
        self.abort(seq)

    def abort_all(self) -> None:
        self.abort(*self.live.values())

    def end_transfers(self) -> None:
        """End the transfers of the requests that have been released."""
        driver = self.driver
        if driver.leaving:
            self.idle()
        for name in driver.leaving:
            if name in driver.connector.loads:
                self.do(Transfer(name, "load-ends"))
            if name in driver.connector.saves:
                self.do(Transfer(name, "save-ends"))
        if driver.leaving:
            self.idle()

    def check_for_leaks(self) -> None:
        """End a story: overwrite idle memory, release every request, and fill the pool again."""
        driver = self.driver
        while driver.pending:
            self.do(Run())
        driver.is_ending, driver.polls, driver.listed = True, False, None
        for seq in self.live.values():
            if seq.drafts:
                self.do(Accept(seq.name, 0))
        if driver.holders():
            self.overwrite_idle_memory()
        self.abort_all()
        self.end_transfers()
        if leaving := list(driver.leaving):
            message = f"the connector is not asked whether the transfers of {leaving} have ended"
            raise Violation("CONN-7", message)
        self.settle()
        driver.usage()
        with self.blame("PAGE-3", "PAGE-2"):
            self.leave_room_for(0)
        if driver.is_transferring:
            self.settle()
        driver.usage()

    @contextmanager
    def blame(self, clause: str, *instead_of: str) -> Iterator[None]:
        """Within this context, report a violation of any clause in `instead_of` under `clause`."""
        try:
            yield
        except (Violation, Failure) as error:
            violation = error.violation if isinstance(error, Failure) else error
            if violation.finding.clause in instead_of:
                violation.finding = replace(violation.finding, clause=clause)
            raise

    def meets(self, *premises: Premise) -> bool:
        """Whether these premises hold. They always do, unless the story runs under conditions."""
        return True

    def expect(
        self, clause: str, holds: object, message: str, gist: str = "", **details: object
    ) -> None:
        """End the case if a MUST does not hold. Note a SHOULD that does not, and go on."""
        if not holds:
            Violation(clause, message, gist=gist, **details).raise_or_note(self.loop.notes)

    def expect_equal(self, clause: str, what: str, found: object, expected: object) -> None:
        message = f"unexpected value for {what}"
        self.expect(clause, found == expected, message, what, expected=expected, found=found)

    def required_hit(self, cached: int) -> int:
        """How many tokens a hit must have if this many match, going by the manager's traits."""
        traits = self.driver.settings.traits
        if cached % self.block and cached % traits.hit_granularity:
            return 0  # Whether a shorter hit is possible depends on the model.
        if traits.recomputed_blocks:
            return max(0, cached // self.block - traits.recomputed_blocks) * self.block
        return cached

    def expect_hit(self, clause: str, seq: Seq, least: int, most: int | None = None) -> None:
        """Require a hit from `least` to `most`, which defaults to `least`. Traits may lower it.

        A wrong hit puts the expectation into the log, so that the scenario fails in the same way.
        """
        if most is None:
            most = least
        required = self.required_hit(least)
        if required <= (seq.hit or 0) <= most:
            return
        log = self.loop.log
        for index, op in reversed(list(enumerate(log))):
            if isinstance(op, Admit) and op.request == seq.name:
                bounds = {"reused": {"min": least, "max": most}, "clause": clause}
                log[index] = replace(op, expect=bounds)
                break
        Violation(
            clause,
            f"request `{seq}` reuses the wrong number of tokens",
            gist=f"{seq}, hit {seq.hit or 0}",
            request=f"{seq}, with {seq.prompt_length} tokens in blocks of {self.block}",
            expected=f"a hit of {required}" + (f" to {most}" if most > required else ""),
            found=f"a hit of {seq.hit}",
        ).raise_or_note(self.loop.notes)
