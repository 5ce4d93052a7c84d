"""Page moves are ordered by events alone, however late any of the three streams runs."""

import inspect
import itertools
import random
import re
import sys

import pytest
import torch
from serving import forward, make, needs_cuda

from kvref.storage import Streams, moves
from kvref.storage.streams import CudaStreams

STREAMS = ["model", "copies", "offloads"]
LATE = [late for count in (1, 2) for late in itertools.combinations(STREAMS, count)]
WAITS = [
    (name, wait)
    for name, method in inspect.getmembers(moves.Mover, inspect.isfunction)
    for wait in re.findall(r"streams\.(\w*wait\w*)", inspect.getsource(method))
]
"""Each wait in the source, by the method that it stands in."""


class Queue:
    def __init__(self):
        self.items, self.done = [], 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.items[self.done - 1]()

    def run(self):
        self.run_until(len(self.items))

    def wait_for(self, other, event=None):
        event = len(other.items) if event is None else event
        self.items.append(lambda: other.run_until(event))


class LateStreams(Streams):
    """Simulated streams. A late one runs its work only when forced to, and the others at once."""

    def __init__(self, *late):
        self.model, self.copies, self.offloads, self.host_waits = Queue(), Queue(), Queue(), 0
        self.prompt = [getattr(self, name) for name in STREAMS if name not in late]

    def queue(self, stream, work):
        stream.items.append(work)
        for prompt in self.prompt:
            prompt.run()
        return len(stream.items)

    def compute(self, work):
        self.queue(self.model, work)

    def finish(self):
        self.model.run()

    def copy(self, work):
        self.queue(self.copies, work)

    def offload(self, work):
        return self.queue(self.offloads, work)

    def copies_wait_for_model(self):
        self.copies.wait_for(self.model)

    def copies_wait_for_offload(self, event):
        self.copies.wait_for(self.offloads, event or 0)

    def offloads_wait_for_copies(self):
        self.offloads.wait_for(self.copies)

    def model_waits_for_copies(self):
        self.model.wait_for(self.copies)

    def host_waits_for_copies(self):
        self.host_waits += 1
        self.copies.run()
        self.offloads.run()


class SlowStreams(CudaStreams):
    """Real streams. On the late ones, a kernel of a few milliseconds stands before all work."""

    def __init__(self, *late):
        super().__init__(torch.device("cuda", 0))
        self.late = late

    def slowed(self, name, work):
        return lambda: (name in self.late and torch.cuda._sleep(4_000_000), work())

    def compute(self, work):
        self.slowed("model", work)()

    def finish(self):
        torch.cuda.synchronize()

    def copy(self, work):
        super().copy(self.slowed("copies", work))

    def offload(self, work):
        return super().offload(self.slowed("offloads", work))


KINDS = [LateStreams, pytest.param(SlowStreams, marks=needs_cuda)]


def wrong_reads(streams, **tiers):
    """Serves forks of a few prompts through tight tiers. Each page holds 16 bytes."""
    device = "cuda" if isinstance(streams, CudaStreams) else "cpu"
    manager = make(pages=6, tensors=True, device=device, **tiers)
    manager.storage.streams = streams
    rng, reads, hits = random.Random(0), [], 0
    prompts = [list(range(100 * n + 1, 100 * n + 15)) for n in range(6)]
    for name in range(120):
        tokens = [*rng.choice(prompts)[: rng.randint(5, 14)], 9000 + name]
        hits += manager.admit(name, tokens) > 0
        step = manager.reserve({name: len(tokens)})
        work = forward(manager, name, tokens, step.granted[name])
        streams.compute(lambda work=work, tokens=tokens: reads.append((work(), tokens)))
        manager.computed(step)
        manager.release(name)
    streams.finish()
    assert hits > 60
    return sum(read.tolist() != tokens for read, tokens in reads)


@pytest.fixture
def tierings(tmp_path):
    disk = {"disk_cache_size": 40 * 16, "disk_cache_path": str(tmp_path)}
    return [{"host_cache_size": 40 * 16}, {"host_cache_size": 2 * 16, **disk}]


@pytest.mark.parametrize("late", LATE, ids="+".join)
@pytest.mark.parametrize("kind", KINDS)
def test_every_read_is_right_however_late_a_stream_runs(kind, late, tierings):
    assert [wrong_reads(kind(*late), **tiers) for tiers in tierings] == [0, 0]


@pytest.mark.parametrize(("caller", "wait"), WAITS)
@pytest.mark.parametrize("kind", KINDS)
def test_removing_any_one_wait_corrupts_a_read(kind, caller, wait, tierings):
    def unless_there(self, *event):
        if sys._getframe(1).f_code.co_name != caller:
            getattr(kind, wait)(self, *event)

    careless = type("Careless", (kind,), {wait: unless_there})
    assert any(wrong_reads(careless(*late), **tiers) for tiers in tierings for late in LATE)


def test_every_kind_of_wait_is_among_those_removed():
    assert {wait for _, wait in WAITS} == {name for name in vars(Streams) if "wait" in name}


def test_host_tier_never_makes_the_host_wait():
    streams = LateStreams("copies", "offloads")
    assert wrong_reads(streams, host_cache_size=40 * 16) == 0
    assert streams.offloads.items
    assert streams.host_waits == 0


def test_model_does_not_wait_for_an_offload():
    manager = make(pages=4, tensors=True, host_cache_size=40 * 16)
    streams = manager.storage.streams = LateStreams("offloads")
    for name in range(2):
        manager.admit(name, range(100 * name, 100 * name + 16))
        manager.computed(manager.reserve({name: 16}))
        manager.release(name)
    streams.finish()
    assert streams.offloads.items
    assert streams.offloads.done == 0


def test_copies_of_a_whole_batch_are_one_launch():
    manager = make(pages=64, tensors=True)
    manager.admit("seed", range(6))
    manager.computed(manager.reserve({"seed": 6}))
    streams = manager.storage.streams = LateStreams("copies")
    for name in range(20):
        manager.admit(name, [*range(6), 100 + name])
    step = manager.reserve(dict.fromkeys(range(20), 1))
    assert len(step.copies) == 20
    assert len(streams.copies.items) == 2  # One wait, and one copy.
