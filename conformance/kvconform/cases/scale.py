"""Prompts, prefix trees and conversations that are as large as those of a real server."""

from functools import partial

from kvconform.cases.registry import case, reaches
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim

MANY = 1100
"""More than Python's recursion limit, and more than fits in a table of 1,024 entries."""
_AT_ONCE = 275

scale_case = partial(
    case, "CALL-1", "REUSE-3", "PAGE-3", needs=[Capability.REUSE], timeout_factor=20
)


@reaches("hit", "chunked prefill")
@scale_case(block=[4], pages=2 * MANY + 8)
def prompt_in_thousands_of_chunks(sim: Sim) -> None:
    """Each step reads all that came before, so the chunks stay short when the blocks are long."""
    sim.chunk = min(sim.block, 4)
    prompt = sim.serve("alice", sim.tokens(1 + 2 * MANY * sim.chunk)).tokens
    sim.serve("bob", prompt)


@reaches("hit", "batch")
@scale_case(block=[4], pages=5 * MANY)
def thousands_of_children_and_sharers_of_one_prefix(sim: Sim) -> None:
    stem = sim.serve("seed", sim.tokens(blocks=1)).tokens
    prompts = [stem + sim.tokens(blocks=1) for _ in range(2 * MANY)]
    for first in range(0, len(prompts), _AT_ONCE):
        wave = [sim.admit(f"r{n}", prompts[n]) for n in range(first, first + _AT_ONCE)]
        sim.advance(*wave)
        sim.finish(*wave)
    for number in (0, MANY, -1):
        sim.serve("again", prompts[number] + sim.tokens(1))


@reaches("hit")
@scale_case(block=[4], pages=MANY // 2)
def conversation_of_a_thousand_turns(sim: Sim) -> None:
    prompt: list[int] = []
    for turn in range(MANY):
        prompt += sim.tokens(1)
        sim.serve(f"turn-{turn}", prompt, conversation="chat")


@reaches("hit")
@scale_case(block=[1], pages=2**16 + 100, most_tokens=2**20, max_batch_size=8)
def pages_and_positions_outgrow_16_bits(sim: Sim) -> None:
    """In blocks of 1, one prompt has more pages, table entries and keys than 16 bits can count.

    In blocks of 16 or more, only the positions and slots get that far.
    """
    blocks = sim.config.setting("max_tokens") // sim.block - 8 - sim.spare_pages
    prompt = sim.serve("alice", sim.tokens(blocks=blocks)).tokens
    sim.decode(sim.prefill("bob", prompt + sim.tokens(1)), steps=2)


@reaches("hit")
@scale_case(
    block=[1], pages=2**19, most_tokens=2**20, max_batch_size=8, partial=False, thorough=True
)
def keys_outgrow_32_bits(sim: Sim) -> None:
    """Among half a million keys of 32 bits, about 32 pairs collide."""
    pages_and_positions_outgrow_16_bits(sim)
