"""Operations on the cache as a whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from kvconform import protocol
from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.driver.state import Prompt
from kvconform.ops.base import Measures, Op
from kvconform.ops.fields import Media, Name, Scope, Tokens, expectation
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability


@dataclass(frozen=True)
class Lookup(Op):
    tokens: Tokens
    scope: Scope = field(default=protocol.Scope(), kw_only=True)
    media: Sequence[Media] = field(default=(), kw_only=True)

    def needs(self) -> Iterable[Capability | str]:
        used = {
            Capability.LORA: self.scope.lora_id is not None,
            Capability.SALT: self.scope.salt is not None,
            Capability.MEDIA: self.media,
        }
        return [capability for capability, is_used in used.items() if is_used]


@dataclass(frozen=True)
class Probe(Lookup):
    """Asks how many of these tokens are cached."""

    expect: Annotated[Any, expectation("matched")] = None
    op: Literal["probe"] = "probe"

    def needs(self) -> Iterable[Capability | str]:
        return [Capability.PROBE, *super().needs()]

    def apply(self, driver: Driver) -> Measures:
        def read_reports(*, after_probe: bool) -> None:
            driver.count(after_probe=after_probe)
            if driver.config.has_events:
                driver.emit(events.Announced(driver.backend.call("take_events"), after_probe))

        before = driver.backend.usage()
        read_reports(after_probe=False)
        matched = driver.backend.call("probe", self.scope, list(self.tokens), list(self.media))
        read_reports(after_probe=True)
        prompt = Prompt(list(self.tokens), self.scope, self.media)
        driver.emit(events.Probed(prompt, matched, before, driver.backend.usage()))
        return {"matched": matched}

    @move(5, Capability.PROBE)
    @staticmethod
    def draw(walk: Walk) -> None:
        walk.do(Probe(**vars(walk.prompts.draw())))


@dataclass(frozen=True)
class TakeStats(Op):
    """Gives the statistics since the last such operation. An unnamed count of blocks must be 0."""

    expect: Annotated[Any, expectation(*vars(protocol.Stats()))]
    op: Literal["stats"] = "stats"

    def needs(self) -> Iterable[Capability]:
        return [Capability.STATS]

    def apply(self, driver: Driver) -> Measures:
        counts = {name: n for name in vars(protocol.Stats()) if (n := driver.counted.pop(name, 0))}
        implied = {name: n for name, n in counts.items() if not name.endswith("_tokens")}
        named = implied | {name: counts.get(name, 0) for name in self.expect}
        return {name: n for name, n in named.items() if name in driver.settings.counters}


@dataclass(frozen=True)
class CloseConversation(Op):
    conversation: Name
    op: Literal["close"] = "close"

    def needs(self) -> Iterable[Capability]:
        return [Capability.CLOSE_CONVERSATION]

    def apply(self, driver: Driver) -> None:
        driver.backend.call("close_conversation", self.conversation)
        driver.emit(events.ConversationClosed(self.conversation))

    @move(1, Capability.CLOSE_CONVERSATION, suits=lambda driver: driver.settings.max_turns)
    @staticmethod
    def draw(walk: Walk) -> None:
        walk.do(CloseConversation(walk.random.pick(["chat", "other"])))


@dataclass(frozen=True)
class Shutdown(Op):
    """Closes the manager. Another may then find what it has left in the store."""

    op: Literal["shutdown"] = "shutdown"

    def apply(self, driver: Driver) -> None:
        driver.is_closed = True
        driver.backend.call("close")
