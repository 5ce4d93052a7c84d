"""The moves of a random walk. Each plays a few scenario steps, and skips any that is not lawful."""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from kvconform.engine.sequence import Prompt, Seq
from kvconform.engine.sim import Sim
from kvconform.fuzz.dice import Dice
from kvconform.fuzz.prompts import ALPHABET, Prompts
from kvconform.protocol import Capability
from kvconform.scenario import format as fmt
from kvconform.scenario.play import Player

Move = Callable[["Walker", Dice], None]
M = TypeVar("M", bound=Move)

MOVES: dict[str, tuple[int, Callable[[Sim], object]]] = {}
"""By name: how often a move is made, and whether it is possible in a given manager."""

_MOST_LIVE = 5


def move(
    weight: int, where: Capability | Callable[[Sim], object] | None = None
) -> Callable[[M], M]:
    def register(method: M) -> M:
        possible = where if callable(where) else lambda sim: where in (None, *sim.capabilities)
        MOVES[method.__name__] = weight, possible
        return method

    return register


class Walker:
    def __init__(self, sim: Sim, watch: Callable[[fmt.Step], None] | None = None) -> None:
        """`watch` is told of each step that has been played."""
        self._sim, self._watch = sim, watch
        self._player = Player(sim, lenient=True)
        self._prompts = Prompts(sim)
        self._names = (f"r{number}" for number in count())
        self._last_turns: dict[str, Seq] = {}
        self.weights = {name: weight for name, (weight, where) in MOVES.items() if where(sim)}

    def make(self, name: str, dice: Dice) -> None:
        getattr(self, name)(dice)

    @move(10)
    def admit(self, dice: Dice) -> None:
        if len(self._sim.live) >= _MOST_LIVE:
            self.release(dice)
        chats = [None, "chat", "chat", "other"] if self._sim.settings.max_turns else [None]
        chat = dice.pick(chats)
        self._admit(dice, self._prompts.draw(dice, self._last_turns.get(chat or "")), chat)

    @move(6)
    def serve(self, dice: Dice) -> None:
        """A whole request at once, so that a short walk has a full cache and long conversations."""
        self.admit(dice)
        seq = self._sim.admitted[-1] if self._sim.admitted else None
        while seq and seq.remaining and self._sim.live.get(seq.name) is seq:
            position = seq.position
            self._play(fmt.Batch(op="step", wanted={seq.name: seq.remaining}))
            if seq.position <= position:
                return
        if seq:
            self._play(fmt.Release(op="finish", request=seq.name))

    @move(1)
    def admit_sharers(self, dice: Dice) -> None:
        prompt = self._prompts.draw(dice)
        for _ in range(3):
            tokens = [*prompt.tokens, *self._prompts.tokens(dice, dice.below(2))]
            self._admit(dice, Prompt(tokens, prompt.scope, prompt.media), None)

    @move(22)
    def step(self, dice: Dice) -> None:
        self._play(fmt.Batch(op="step", wanted=self._batch(dice)))

    @move(7)
    def release(self, dice: Dice) -> None:
        if seq := self._any_live(dice):
            op: Any = "abort" if seq.remaining > 1 or dice.chance(0.2) else "finish"
            saves = self._sim.config.connector and dice.chance(0.4)
            if not self._play(fmt.Release(op=op, request=seq.name, save=saves)):
                self._play(fmt.Release(op=op, request=seq.name))

    @move(2)
    def preempt(self, dice: Dice) -> None:
        if (seq := self._any_live(dice)) and self._play(
            fmt.Release(op="preempt", request=seq.name)
        ):
            prompt = Prompt(seq.tokens, seq.scope, seq.media)
            self._admit(dice, prompt, seq.request.conversation, seq.name)

    @move(5, Capability.PROBE)
    def probe(self, dice: Dice) -> None:
        self._play(fmt.Probe(op="probe", **_lookup(self._prompts.draw(dice))))

    @move(2, Capability.REVERT)
    def revert(self, dice: Dice) -> None:
        self._play(fmt.Batch(op="revert", wanted=self._batch(dice)))

    @move(2, Capability.RUN_AHEAD)
    def run_ahead(self, dice: Dice) -> None:
        # What a step that was reserved on top of a failed load should do, the spec leaves open.
        if self._sim.connector.failing & self._sim.live.keys():
            return
        for _ in range(2):
            self._play(fmt.Batch(op="reserve", wanted=self._batch(dice)))
        self._play(fmt.Bare(op="run"))
        if dice.chance(0.5):
            self.release(dice)
        self._play(fmt.Bare(op="run"))

    @move(8, lambda sim: sim.config.max_drafts)
    def speculate(self, dice: Dice) -> None:
        if (seq := self._any_live(dice)) is None:
            return
        name, drafts = seq.name, 1 + dice.below(self._sim.config.max_drafts)
        self._play(fmt.Append(op="append", sampled={name: dice.pick(ALPHABET)}))
        tokens: Any = self._prompts.tokens(dice, drafts)
        if self._play(fmt.Propose(op="propose", request=name, tokens=tokens)):
            self._play(fmt.Batch(op="step", wanted={name: seq.remaining}))
            accepted = dice.below(1 + max(0, drafts - seq.remaining))
            self._play(fmt.Accept(op="accept", request=name, count=accepted))

    @move(3, lambda sim: sim.config.has_tiers and Capability.SUSPEND in sim.capabilities)
    def suspend(self, dice: Dice) -> None:
        if seq := self._any_live(dice):
            self._play(fmt.Event(op="suspend", request=seq.name))

    @move(10, lambda sim: sim.config.connector)
    def transfer(self, dice: Dice) -> None:
        script = self._sim.connector
        fails = ["load-fails"] if self._sim.settings.traits.recovers_async_loads else []
        events: list[tuple[Any, str]] = [
            *((op, name) for name in script.loads for op in ("load-writes", "load-ends", *fails)),
            *((op, name) for name in script.saves for op in ("save-reads", "save-ends")),
        ]
        if events:
            op, name = dice.pick(events)
            self._play(fmt.Event(op=op, request=name))

    @move(
        1, lambda sim: sim.settings.max_turns and Capability.CLOSE_CONVERSATION in sim.capabilities
    )
    def close_conversation(self, dice: Dice) -> None:
        self._play(fmt.Close(op="close", conversation=dice.pick(["chat", "other"])))

    @move(1, Capability.RESET)
    def reset(self, dice: Dice) -> None:
        if dice.chance(0.3):
            for name in list(self._sim.live):
                self._play(fmt.Release(op="abort", request=name))
            self._play(fmt.Bare(op="reset"))

    def _play(self, step: fmt.Step) -> bool:
        if (played := self._player.play(step)) and self._watch:
            self._watch(step)
        return played

    def _any_live(self, dice: Dice) -> Seq | None:
        return dice.pick(list(self._sim.live.values())) if self._sim.live else None

    def _admit(self, dice: Dice, prompt: Prompt, chat: str | None, name: str = "") -> None:
        sim, name = self._sim, name or next(self._names)
        details: dict[str, Any] = {"conversation": chat}
        if Capability.PROBE in sim.capabilities and dice.chance(0.25):
            all_but_last = Prompt(prompt.tokens[:-1], prompt.scope, prompt.media)
            self._play(fmt.Probe(op="probe", **_lookup(all_but_last)))
        if sim.config.connector and dice.chance(0.5):
            fails = ["failing"] if sim.settings.traits.recovers_sync_loads else []
            details["external"] = dice.below(1 + (len(prompt.tokens) - 1) // sim.block) * sim.block
            details["load"] = dice.pick(["synchronous", "asynchronous", "asynchronous", *fails])
        if Capability.PRIORITIES in sim.capabilities and dice.chance(0.15):
            details["priority"] = dice.pick([0, 100])
        details["prefill_only"] = Capability.PREFILL_ONLY in sim.capabilities and dice.chance(0.1)
        self._play(fmt.Admit(op="admit", request=name, **_lookup(prompt), **details))
        if chat and name in sim.live:
            self._last_turns[chat] = sim.live[name]

    def _batch(self, dice: Dice) -> dict[str, int]:
        """Some live requests, with a new token for those that have none left to compute."""
        seqs, block = dice.some(list(self._sim.live.values())), self._sim.block
        done = [s for s in seqs if not (s.remaining or s.request.prefill_only)]
        if done:
            sampled = {seq.name: dice.pick(ALPHABET) for seq in done}
            self._play(fmt.Append(op="append", sampled=sampled))
        chunks = [1, max(1, block - 1), block, block + 1, 2 * block, 64 * block, 64 * block]
        return {seq.name: dice.pick(chunks) for seq in seqs if seq.remaining}


def _lookup(prompt: Prompt) -> dict[str, Any]:
    media = [fmt.Media(start=m.start, stop=m.stop, digest=m.digest.hex()) for m in prompt.media]
    scope = fmt.Scope(lora_id=prompt.scope.lora_id, salt=prompt.scope.salt)
    return {"tokens": list(prompt.tokens), "scope": scope, "media": media}
