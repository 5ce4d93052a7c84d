"""Every order of the steps of two or three small requests."""

from collections.abc import Iterator, Sequence

from kvconform.cases.registry import case, reaches
from kvconform.ops.steps import Append, Step
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

PAIR = ("admit", "chunk", "rest", "release")
TRIPLE = ("admit", "rest", "release")


def orders(left: Sequence[int], steps: int) -> Iterator[tuple[int, ...]]:
    """Yield each interleaving of the requests' remaining steps, as indices of requests.

    Each request has `steps` steps in all, and `left` counts those to come. A request begins only
    after the one before it has begun.
    """
    if not any(left):
        yield ()
    for index, count in enumerate(left):
        if count and (index == 0 or left[index - 1] < steps):
            rest = [*left[:index], count - 1, *left[index + 1 :]]
            yield from ((index, *order) for order in orders(rest, steps))


def _play(
    sim: Sim, prompts: Sequence[list[int]], program: Sequence[str], order: Sequence[int]
) -> None:
    done = [0] * len(prompts)
    for index in order:
        action, name = program[done[index]], "abc"[index]
        done[index] += 1
        if action == "admit":
            sim.try_admit(name, prompts[index], conversation="chat")
            continue
        seq = sim.live.get(name)
        if seq is None:
            continue  # Its admission was refused.
        if action == "release":
            sim.release("aborted" if seq.remaining else "finished", seq)
        elif action == "chunk" and seq.remaining:
            sim.do(Step({seq.name: sim.block + 1}))
        elif sim.try_advance(seq):
            sim.do(Append({seq.name: index}))
            sim.do(Step({seq.name: 1}))


def _play_all(sim: Sim, prompts: Sequence[list[int]], program: Sequence[str]) -> None:
    for order in orders([len(program)] * len(prompts), len(program)):
        with sim.sibling() as fresh:
            _play(fresh, prompts, program, order)
            fresh.try_prefill("last", [*prompts[0], 0, 0])


@reaches("duplicates", "hit on a live request")
@case("KV-1", "KV-2", "PAGE-3", first=["long", "short"], pages=[5, 24])
@case(
    "KV-1",
    "KV-2",
    "PAGE-3",
    first=["short"],
    shape=["short-window", "mamba-hybrid"],
    policy=POLICIES[::2],
    pages=24,
)
def every_order_of_two_requests(sim: Sim, first: str) -> None:
    """The short prompt ends inside a block of the long one, and both share the block before."""
    long = sim.tokens(blocks=3)
    prompts = [long, long[: 2 * sim.block - 1]]
    _play_all(sim, prompts if first == "long" else prompts[::-1], PAIR)


@reaches("duplicates", "hit on a live request")
@case("KV-1", "KV-2", "PAGE-3", pages=5)
def every_order_of_three_requests(sim: Sim) -> None:
    """A prompt, a fork of it and an unrelated prompt, in a pool that holds only two of them."""
    prompt = sim.tokens(-1, blocks=2)
    _play_all(sim, [prompt, prompt[: sim.block + 1] + sim.tokens(1), sim.tokens(blocks=2)], TRIPLE)
