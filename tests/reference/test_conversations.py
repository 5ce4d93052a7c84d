"""kvref closes a conversation in one scope. The suite's protocol closes its id in every scope."""

import pytest
from serving import make, prefill

import kvref

LAYERS = kvref.FullAttention(), kvref.SlidingWindow(8)
OURS = kvref.ReuseScope(salt="ours")


@pytest.mark.parametrize(
    "other", [None, kvref.ReuseScope(salt="theirs"), kvref.ReuseScope(1, "ours")]
)
def test_only_its_own_scope_closes_a_conversation(other):
    manager = make(LAYERS, policy="per_conversation")
    prefill(manager, "turn", range(16), scope=OURS, conversation="chat")
    manager.release("turn")
    manager.close_conversation("chat", other)
    assert manager.probe_reuse(OURS, range(16)) == 16
    manager.close_conversation("chat", OURS)
    assert manager.probe_reuse(OURS, range(16)) == 0
