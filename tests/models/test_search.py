"""Beams and accepted drafts have the logits of a model that has no cache."""

import pytest
import torch
from chats import TOLERANCE
from search import beam_search, speculate
from subjects import BUILDERS, DEVICE, load

from kvref import KVCacheManager

ATTENTION_ONLY = ["smollm", "sliding_window"]


def manager_for(subject):
    cache = {"dtype": "float32", "tokens_per_block": 4, "max_tokens": 128}
    manager = KVCacheManager({"kv_cache_config": cache}, subject.runner.layers, device=DEVICE)
    for index in range(len(subject.runner.layers)):
        manager.storage.kv(index).fill_(torch.nan)
    return manager


def with_wrong_branches_first(subject):
    """Returns a `guess` whose accepted drafts all have to move, and the greedy tokens."""
    manager = manager_for(subject)
    (greedy,) = subject.runner.generate(manager, [subject.text[:18]], max_new_tokens=13)

    def guess(reply):
        first, second, third = greedy.tokens[len(reply.tokens) :][:3]
        return [first ^ 1, second, first, second ^ 1, second, third], [-1, 0, -1, 2, 2, 4]

    return guess, greedy.tokens


@pytest.mark.parametrize("name", BUILDERS)
def test_every_beam_has_the_stock_logits(name):
    subject = load(name)
    manager = manager_for(subject)
    beams = beam_search(subject.runner, manager, subject.text[:18], width=3, length=7)
    assert len({tuple(beam.tokens) for beam in beams}) == 3
    assert max(map(subject.logit_error, beams)) < TOLERANCE
    assert not any(usage.in_use for usage in manager.usage())


@pytest.mark.parametrize("name", ATTENTION_ONLY)
def test_accepted_paths_have_the_stock_logits(name):
    subject = load(name)
    guess, greedy = with_wrong_branches_first(subject)
    reply = speculate(subject.runner, manager_for(subject), subject.text[:18], guess, steps=3)
    assert reply.tokens == greedy
    assert subject.logit_error(reply) < TOLERANCE


def test_a_path_that_is_not_moved_shows_in_the_logits():
    subject = load("sliding_window")
    manager, (guess, _) = manager_for(subject), with_wrong_branches_first(subject)
    manager.storage.copy_slots = lambda *_: None
    reply = speculate(subject.runner, manager, subject.text[:18], guess, steps=2)
    assert subject.logit_error(reply) > 100 * TOLERANCE
