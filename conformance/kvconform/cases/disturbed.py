"""A `Sim` that adds conditions, such as preemptions, around the steps of an unchanged story."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kvconform.checks.model.ledger import common_length
from kvconform.driver.config import Config
from kvconform.driver.errors import NoRoom
from kvconform.driver.fingerprints import token_keys
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq
from kvconform.ops.drafts import Accept, Propose
from kvconform.ops.requests import Release, Suspend
from kvconform.ops.steps import Reserve, Revert, Run, Step, advance
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Reason, Scope
from kvconform.sim.loop import Loop
from kvconform.sim.premises import Premise
from kvconform.sim.sim import Sim

_MOST_DISTURBANCES = 8
"""The limit for one story. More disturbances would mostly cost time."""


@dataclass(frozen=True)
class Conditions:
    pool: str
    """A `warm` pool has been through evictions. A `short` one is warm, and also evicts the last
    page of each request that ends."""
    prefix: str
    """Where a prefix is when the next request comes."""
    disturbance: str
    duplicate: bool
    """Whether another request computes each prompt alongside."""
    saving: bool
    """Whether each request ends with a save pending."""


class Disturbed(Sim):
    def __init__(self, conditions: Conditions, loop: Loop, config: Config, name: str) -> None:
        super().__init__(loop, config, name)
        self._conditions = conditions
        self._is_story = False
        """Whether the story itself is calling, and not a helper on its behalf."""
        self._disturbances_left = _MOST_DISTURBANCES
        self._admissions = 0
        self._duplicates: dict[str, Seq] = {}
        """The helper request that computes the same prompt, by the name of the story's request."""
        self._elder: Seq | None = None
        """Under `squeezed`, an older helper request that holds the rest of the pool."""

    @contextmanager
    def telling(self, is_story: bool = True) -> Iterator[None]:
        """Inside this block, calls count as the story's own if `is_story`, and get conditions."""
        before, self._is_story = self._is_story, is_story
        try:
            yield
        finally:
            self._is_story = before

    def warm_up(self) -> None:
        """Serve up to six batches of short prompts, until two have left no page free."""
        if self._conditions.pool == "fresh":
            return
        times_full = 0
        for turn in range(6):
            numbers = range(turn, turn + max(1, self.pool_blocks // 6))
            prompts = [self.tokens(n % 3, blocks=2 + n % 2) for n in numbers]
            batch = [self.try_admit(f"warm-{turn}-{n}", prompt) for n, prompt in enumerate(prompts)]
            has_run = self.try_advance(*filter(None, batch))
            self.release("finished" if has_run else "aborted", *batch)
            if not self.driver.usage()[0].free:
                times_full += 1
            if times_full == 2:
                break

    def meets(self, *premises: Premise) -> bool:
        conditions, config = self._conditions, self.config
        has_window = any(layer.kind == "window" for layer in config.layers)
        is_computed_again = (
            conditions.duplicate
            or conditions.prefix == "prefill-server"
            or conditions.disturbance in ("preempted", "squeezed")
        )
        holds = {
            Premise.NO_EVICTION: not self.model.budget.may_have_evicted,
            Premise.COMPUTED_ONCE: not is_computed_again,
            Premise.NO_CONNECTOR: not (config.connector or config.store),
            Premise.FULL_ATTENTION: not (has_window or config.has_state),
            Premise.WINDOW: has_window and not config.has_state,
            Premise.STATE: config.has_state,
        }
        return all(holds[premise] for premise in premises)

    def filler(self, blocks: int, **details: Any) -> Seq | None:
        with self.telling(False):
            return super().filler(blocks, **details)

    def try_admit(self, name: str, tokens: Sequence[int], **details: Any) -> Seq | None:
        if not self._is_story:
            return super().try_admit(name, tokens, **details)
        with self.telling(False):
            self._clear_the_way(name, blocks_for(len(tokens), self.block))
            details |= self._offer(tokens, details)
            seq = self.try_admit(name, tokens, **details)
            if seq and self._conditions.duplicate and len(self._duplicates) < 2:
                twin = f"duplicate-{len(self.driver.admitted)}"
                if other := self.try_admit(twin, tokens, **details | {"conversation": None}):
                    self._duplicates[name] = other
            return seq

    def prefill(self, name: str, tokens: Sequence[int], **details: Any) -> Seq:
        if self._is_story and len(tokens) > 1 and self._spend_disturbance("preempted"):
            first = self.admit(name, tokens, **details)
            self.advance(first, count=len(tokens) // 2)
            self.preempt(first)
        return super().prefill(name, tokens, **details)

    def advance(self, *seqs: Seq, count: int | None = None) -> None:
        if not self._is_story:
            super().advance(*seqs, count=count)
            return
        with self.telling(False):
            try:
                self._advance(seqs, count)
            except NoRoom:  # The helpers give way to the story.
                self.abort(self._elder, *self._duplicates.values())
                self._elder, self._duplicates = None, {}
                raise
            self._squeeze()

    def decode(self, *seqs: Seq, steps: int = 1) -> None:
        """Leave out the helpers' requests, for a story that passes all of `sim.live`."""
        helpers = [self._elder, *self._duplicates.values()] if self._is_story else []
        super().decode(*(seq for seq in seqs if seq not in helpers), steps=steps)

    def release(self, reason: Reason, *seqs: Seq | None, save: bool = False) -> None:
        if not self._is_story:
            super().release(reason, *seqs, save=save)
            return
        with self.telling(False):
            for seq in filter(None, seqs):
                self._release(reason, self.live[seq.name], save)

    def abort_all(self) -> None:
        with self.telling(False):
            super().abort_all()
        self._elder, self._duplicates = None, {}

    def _spend_disturbance(self, disturbance: str) -> bool:
        """Whether to apply this disturbance. If so, it counts towards the story's limit."""
        is_due = self._conditions.disturbance == disturbance and self._disturbances_left > 0
        if is_due:
            self._disturbances_left -= 1
        return is_due

    def _clear_the_way(self, name: str, blocks: int) -> None:
        """Before an admission: end what is left of earlier requests, and move their prefixes."""
        conditions, saves = self._conditions, self.driver.connector.saves
        self._end_helpers()
        self._admissions += 1
        moves = conditions.prefix != "device" and self._admissions > 1
        if (saves or moves) and self._admissions <= _MOST_DISTURBANCES:
            self.overwrite_idle_memory()
        for saver in list(saves):
            self.do(Transfer(saver, "save-ends"))
        if self.driver.leaving:
            self.idle()
        room = self.idle_blocks() - blocks - 1
        if room > 0 and self._spend_disturbance("squeezed"):
            self._elder = self.filler(room)

    def _end_helpers(self) -> None:
        ended = [name for name in self._duplicates if name not in self.live]
        for seq in filter(None, [self._elder, *map(self._duplicates.pop, ended)]):
            self._end_helper(seq)
        self._elder = None

    def _end_helper(self, seq: Seq) -> None:
        self.release("aborted" if seq.remaining else "finished", seq)

    def _offer(self, tokens: Sequence[int], details: dict[str, Any]) -> dict[str, Any]:
        """The `Admit` fields with which the suite's connector offers this prompt.

        A store has each whole block that has been computed. A prefill server has all but the last
        token.
        """
        if self._conditions.prefix == "prefill-server":
            return {"external": len(tokens) - 1, "load": "asynchronous"}
        if self._conditions.prefix not in ("synchronous", "asynchronous"):
            return {}
        keys, scope = token_keys(tokens, details.get("media", ())), details.get("scope", Scope())
        earlier = (seq for seq in self.driver.admitted if seq.scope == scope)
        known = max(
            (common_length(seq.keys[: seq.position], keys[:-1]) for seq in earlier), default=0
        )
        load = "failing" if self._next_load_fails() else self._conditions.prefix
        return {"external": known - known % self.block, "load": load}

    def _next_load_fails(self) -> bool:
        """Every third synchronous load fails, if the manager can recover from that.

        None fails under `ahead` or `reverted`, as the spec does not say what becomes of a step that
        is reserved on top of a failed load.
        """
        return (
            self._conditions.prefix == "synchronous"
            and self._conditions.disturbance not in ("ahead", "reverted")
            and self.driver.settings.traits.recovers_sync_loads
            and self._admissions % 3 == 0
        )

    def _advance(self, seqs: Sequence[Seq], count: int | None) -> None:
        for step in advance(self.driver, seqs, count, self.chunk):
            alongside = {
                self._duplicates[n].name: k for n, k in step.wanted.items() if n in self._duplicates
            }
            self._step(Step({**step.wanted, **alongside}))
            for name in list(self.driver.connector.loads):
                self.do(Transfer(name, "load-ends"))

    def _step(self, step: Step) -> None:
        running = [self.live[name] for name in step.wanted if self.live[name].first_step]
        if running and self._spend_disturbance("evicting"):
            self.overwrite_idle_memory()
        if running and self._spend_disturbance("suspended"):
            for seq in running:
                self.try_do(Suspend(seq.name))
            self.overwrite_idle_memory()
        if self._spend_disturbance("reverted"):
            self.do(Revert(step.wanted))
        if self._spend_disturbance("ahead"):
            self.do(Reserve({name: (count + 1) // 2 for name, count in step.wanted.items()}))
            self.do(Reserve({name: count // 2 for name, count in step.wanted.items() if count > 1}))
            self.do(Run())
            self.do(Run())
            return
        drafts = self.config.max_drafts
        drafting = []
        for seq in running:
            if drafts and self.try_do(Propose(seq.name, self.tokens(drafts))):
                drafting.append(seq)
        self.do(Step({**step.wanted, **{seq.name: seq.remaining for seq in drafting}}))
        for seq in drafting:
            self.do(Accept(seq.name, 0))

    def _squeeze(self) -> None:
        """Let the elder decode until it preempts a request, and end it. Then compute the preempted
        requests again, up to where they were."""
        if not (elder := self._elder):
            return
        reached = {seq: seq.reserved for seq in self.live.values() if seq is not elder}
        with suppress(NoRoom):
            for _ in range(3 * self.block + 1):
                if elder.remaining or any(seq.reserved < end for seq, end in reached.items()):
                    break
                self.decode(elder)
        self._end_helpers()
        for seq, end in reached.items():
            if seq.reserved < end:
                self._advance([seq], None if end == len(seq.tokens) else 1)

    def _release(self, reason: Reason, seq: Seq, save: bool) -> None:
        may_go_on = reason == "finished" and not seq.remaining and not seq.request.prefill_only
        if (
            may_go_on
            and len(seq.tokens) > seq.prompt_length
            and self._spend_disturbance("preempted")
        ):
            self.preempt(seq)
            self.idle()
            seq = self.resume(seq)
        # A duplicate sometimes ends before the story's request, and otherwise after it.
        if seq.name in self._duplicates and len(self.driver.admitted) % 3 == 0:
            self._end_helper(self._duplicates.pop(seq.name))
        saves = save or bool(self._conditions.saving and seq.first_step)
        ending = Release(seq.name, "finish" if reason == "finished" else "abort", save=True)
        if not (saves and reason != "preempted" and self.try_do(ending)):
            self.release(reason, seq)
        if self._conditions.pool == "short" and seq.first_step and self._disturbances_left > 0:
            self.overwrite_idle_memory(but=blocks_for(seq.position, self.block) - 1)
