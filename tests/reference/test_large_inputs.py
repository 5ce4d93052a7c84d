"""Sizes at which recursion, or work that is quadratic in blocks, would show."""

from array import array

import numpy as np
import pytest
from serving import make, prefill

import kvref


def test_prompt_of_a_million_tokens():
    manager, prompt = make(block=16, pages=2**17), np.arange(1_000_000)
    manager.admit("a", prompt)
    while (step := manager.reserve({"a": 8192})).granted:
        manager.computed(step)
    manager.release("a")
    assert manager.admit("b", np.append(prompt, 0)) == 1_000_000


@pytest.mark.parametrize("kind", [kvref.FullAttention(), kvref.SlidingWindow(4)], ids=str)
def test_chain_of_ten_thousand_turns(kind):
    manager = make([kvref.FullAttention(), kind], pages=2**14, policy="per_conversation")
    history = np.arange(3 * 10_000)
    for turn in range(10_000):
        steps = prefill(manager, "turn", history[: 3 * turn + 3], conversation="chat")
        assert steps[0].granted["turn"].start == 3 * turn
        manager.release("turn")


def test_tree_deeper_than_the_recursion_limit():
    depth = 1500
    manager, trunk = make(block=1, pages=2 * depth + 1), np.arange(depth)
    for fork in reversed(range(depth)):  # Each leaves the trunk one token before the last did.
        prefill(manager, "fork", np.append(trunk[: fork + 1], depth))
        manager.release("fork")
    assert manager.probe_reuse(None, trunk) == depth
    manager.reset()
    assert manager.usage()[0].free == 2 * depth + 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda tokens: array("q", tokens),
        lambda tokens: array("I", tokens),
        lambda tokens: np.array(tokens, np.int32),
        lambda tokens: np.array(tokens, ">i8"),
        lambda tokens: np.repeat(np.array(tokens, np.uint32), 2)[::2],
    ],
)
def test_arrays_are_the_same_prompt_as_a_list(convert):
    manager, tokens = make(), [5, 70_000, 2**31 - 1, 0, 9]
    prefill(manager, "list", tokens)
    assert manager.admit("array", convert([*tokens, 1])) == len(tokens)
