"""Beam search, and greedy decoding with trees of drafts. Both keep every position's logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from runner import Reply, Runner

from kvref import KVCacheManager

Tree = tuple[list[int], list[int]]
"""Draft tokens, and for each the index of the draft that it follows, or -1."""


def beam_search(
    runner: Runner, manager: KVCacheManager, prompt: Sequence[int], *, width: int, length: int
) -> list[Reply]:
    """The best first. Each new beam is a fork of an old one, and the old ones then all end."""
    ids = count(1)
    beams, scores = {0: Reply(prompt, reused=manager.admit(0, prompt))}, torch.zeros(1)
    for _ in range(length):
        _compute(runner, manager, beams)
        logits = torch.stack([beam.logits[-1] for beam in beams.values()]).cpu()
        scores, best = (scores[:, None] + logits.log_softmax(dim=1)).flatten().topk(width)
        old, beams = beams, {}
        for row, token in (divmod(choice, logits.shape[1]) for choice in best.tolist()):
            parent, beam = list(old.items())[row]
            manager.fork(parent, child := next(ids))
            manager.append({child: token})
            beams[child] = replace(beam, tokens=[*beam.tokens, token], logits=beam.logits[:])
        for request in old:
            manager.release(request)
    for request in beams:
        manager.release(request)
    return list(beams.values())


def speculate(
    runner: Runner,
    manager: KVCacheManager,
    prompt: Sequence[int],
    guess: Callable[[Reply], Tree],
    *,
    steps: int,
) -> Reply:
    """Each step keeps the path of `guess`'s tree that the model would have generated itself."""
    reply = Reply(prompt, reused=manager.admit(0, prompt))
    _compute(runner, manager, {0: reply})
    reply.tokens.append(int(reply.logits[-1].argmax()))
    for _ in range(steps):
        drafts, parents = guess(reply)
        manager.append({0: reply.tokens[-1]})
        manager.propose(0, drafts)
        step = manager.reserve({0: 1 + len(drafts)})
        with_drafts = replace(reply, tokens=reply.tokens + drafts)
        logits = runner.forward(manager, step, {0: with_drafts}, True, parents)[0]
        manager.computed(step)
        edges = {edge: draft for draft, edge in enumerate(zip(parents, drafts, strict=True))}
        path, last = [], -1
        while True:
            reply.logits.append(logits[1 + last])
            reply.tokens.append(int(logits[1 + last].argmax()))
            if (last, reply.tokens[-1]) not in edges:
                break
            path.append(last := edges[last, reply.tokens[-1]])
        manager.accept_path(0, path)
    manager.release(0)
    return reply


def _compute(runner: Runner, manager: KVCacheManager, live: Mapping[int, Reply]) -> None:
    """All that each request has left. A snapshot point may cut that into several steps."""
    while wanted := {
        request: left
        for request, r in live.items()
        if (left := len(r.prompt) + len(r.tokens) - r.reused - len(r.logits))
    }:
        if not (step := manager.reserve(wanted)).granted:
            raise MemoryError("the pool cannot hold this batch, and nothing here preempts")
        for request, rows in runner.forward(manager, step, live, True).items():
            live[request].logits.extend(rows)
        manager.computed(step)
