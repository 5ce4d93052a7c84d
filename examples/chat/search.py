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
    """Return the beams, best first. At each step, forks of the old beams replace them all."""
    ids = count(1)
    hit = manager.admit(0, prompt)
    beams = {0: Reply(prompt, reused=hit)}
    scores = torch.zeros(1)
    for _ in range(length):
        _compute(runner, manager, beams)
        logits = torch.stack([beam.logits[-1] for beam in beams.values()]).cpu()
        scores, best = (scores[:, None] + logits.log_softmax(dim=1)).flatten().topk(width)
        old = list(beams.items())
        beams = {}
        for choice in best.tolist():
            row, token = divmod(choice, logits.shape[1])
            parent, beam = old[row]
            child = next(ids)
            manager.fork(parent, child)
            manager.append({child: token})
            beams[child] = replace(beam, tokens=[*beam.tokens, token], logits=beam.logits[:])
        for request, _ in old:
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
    """Decode greedily, keeping of each tree from `guess` the path that the model agrees with."""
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
        path = []
        last = -1
        while True:
            reply.logits.append(logits[1 + last])
            token = int(logits[1 + last].argmax())
            reply.tokens.append(token)
            if (last, token) not in edges:
                break
            last = edges[last, token]
            path.append(last)
        manager.accept_path(0, path)
    manager.release(0)
    return reply


def _compute(runner: Runner, manager: KVCacheManager, live: Mapping[int, Reply]) -> None:
    """Compute the tokens that each request has left. A snapshot point may take an extra step."""
    while True:
        wanted = {}
        for request, reply in live.items():
            left = len(reply.prompt) + len(reply.tokens) - reply.reused - len(reply.logits)
            if left:
                wanted[request] = left
        if not wanted:
            return
        step = manager.reserve(wanted)
        if not step.granted:
            raise MemoryError("the pool cannot hold this batch, and nothing here preempts")
        for request, rows in runner.forward(manager, step, live, True).items():
            live[request].logits.extend(rows)
        manager.computed(step)
