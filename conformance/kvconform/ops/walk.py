"""The state of one random walk, and the moves that it can make."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from kvconform.driver.driver import Driver
from kvconform.driver.state import Seq
from kvconform.ops.base import Op
from kvconform.ops.prompts import Prompts
from kvconform.ops.stable_random import StableRandom
from kvconform.protocol import Capability


class Walk:
    def __init__(self, driver: Driver, random: StableRandom, do: Callable[[Op], bool]) -> None:
        """`do` skips an operation whose precondition is not met, and then returns false."""
        self.driver, self.random, self.do = driver, random, do
        self.prompts = Prompts(driver, random)
        self.names = (f"r{number}" for number in count())
        self.last_turns: dict[str | None, Seq] = {}

    def any_live(self) -> Seq | None:
        return self.random.pick(list(self.driver.live.values())) if self.driver.live else None


@dataclass(frozen=True)
class Move:
    """Draws an operation, with those that lead up to it or follow from it."""

    make: Callable[[Walk], None]
    weight: int
    needs: tuple[Capability, ...]
    suits: Callable[[Driver], object]


MOVES: list[Move] = []


def move(
    weight: int, *needs: Capability, suits: Callable[[Driver], object] = bool
) -> Callable[[Callable[[Walk], None]], Move]:
    """Register a move. A walk makes it only with these capabilities, and if `suits(driver)`."""

    def register(make: Callable[[Walk], None]) -> Move:
        MOVES.append(Move(make, weight, needs, suits))
        return MOVES[-1]

    return register
