"""Page moves are ordered by events alone. Two simulated streams run as adversely as they may."""

import random

import pytest
from serving import forward, make

from kvref.storage import Streams

WAITS = ["copies_wait_for_model", "model_waits_for_copies", "host_waits_for_copies"]


class Queue:
    def __init__(self):
        self.items, self.done = [], 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.items[self.done - 1]()

    def run(self):
        self.run_until(len(self.items))

    def wait_for(self, other):
        event = len(other.items)
        self.items.append(lambda: other.run_until(event))


class LateStreams(Streams):
    """One stream runs its work at once. The other runs it only when an event forces it to."""

    def __init__(self, late):
        self.model, self.copies, self.host_waits = Queue(), Queue(), 0
        self.prompt = self.model if late == "copies" else self.copies

    def compute(self, work):
        self.model.items.append(work)
        self.prompt.run()

    def copy(self, work):
        self.copies.items.append(work)
        self.prompt.run()

    def copies_wait_for_model(self):
        self.copies.wait_for(self.model)

    def model_waits_for_copies(self):
        self.model.wait_for(self.copies)

    def host_waits_for_copies(self):
        self.host_waits += 1
        self.copies.run()


def wrong_reads(streams, **tiers):
    """Serves forks of a few prompts through tight tiers. Each page holds 16 bytes."""
    manager = make(pages=6, tensors=True, **tiers)
    manager.storage.streams = streams
    rng, wrong, hits = random.Random(0), [], 0
    prompts = [list(range(100 * n + 1, 100 * n + 15)) for n in range(6)]
    for name in range(120):
        tokens = [*rng.choice(prompts)[: rng.randint(5, 14)], 9000 + name]
        hits += manager.admit(name, tokens) > 0
        step = manager.reserve({name: len(tokens)})
        work = forward(manager, name, tokens, step.granted[name])
        streams.compute(lambda work=work, tokens=tokens: wrong.append(work() != tokens))
        manager.computed(step)
        manager.release(name)
    streams.model.run()
    assert hits > 60
    return sum(wrong)


@pytest.fixture
def three_tiers(tmp_path):
    return {"host_cache_size": 2 * 16, "disk_cache_size": 40 * 16, "disk_cache_path": str(tmp_path)}


@pytest.mark.parametrize("late", ["copies", "model"])
def test_every_read_is_right_however_late_a_stream_runs(late, three_tiers):
    assert wrong_reads(LateStreams(late), **three_tiers) == 0


@pytest.mark.parametrize("wait", WAITS)
def test_removing_any_one_wait_corrupts_a_read(wait, three_tiers):
    careless = type("Careless", (LateStreams,), {wait: lambda self: None})
    assert sum(wrong_reads(careless(late), **three_tiers) for late in ("copies", "model")) > 0


def test_these_are_all_the_waits():
    assert [name for name in vars(Streams) if "wait" in name] == WAITS


def test_host_tier_never_makes_the_host_wait():
    streams = LateStreams("copies")
    assert wrong_reads(streams, host_cache_size=40 * 16) == 0
    assert streams.copies.items
    assert streams.host_waits == 0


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
