"""The fast path answers as the plain manager does.

A call that names a request takes it off the fast path. The suite makes such calls at every step,
so only these tests see a long stay there.
"""

import subprocess
import sys
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from serving import make, prefill

import kvref

BLOCK = 4
PAGES = 48
MODELS = [
    [kvref.FullAttention(), kvref.Compressed(2)],
    [kvref.FullAttention(), kvref.SlidingWindow(6)],
    [kvref.FullAttention(), kvref.Recurrent()],
]
TOKEN = st.integers(0, 1)
while_live = precondition(lambda self: self.tokens)


class FastAndPlain(RuleBasedStateMachine):
    """Makes the same calls on both managers. Their pages may differ, so slots are not compared."""

    @initialize(
        layers=st.sampled_from(MODELS), policy=st.sampled_from(["all_reusable", "per_request"])
    )
    def start(self, layers, policy):
        self.fast, self.plain = self.managers = [
            make(layers, pages=PAGES, policy=policy, tensors=True, plain=plain)
            for plain in (False, True)
        ]
        self.names = count()
        self.tokens = {}
        self.ended = []

    def same(self, call):
        fast, plain = map(call, self.managers)
        assert fast == plain
        return plain

    def make_room(self):
        """With too few pages, the fast path may rightly serve other requests."""
        while self.tokens and min(u.free + u.cached for u in self.plain.usage()) < PAGES // 2:
            self.end(next(iter(self.tokens)))

    def end(self, name):
        self.same(lambda manager: manager.release(name))
        self.ended.append(self.tokens.pop(name))

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.tokens)))

    @precondition(lambda self: len(self.tokens) < 4)
    @rule(data=st.data(), more=st.lists(TOKEN, min_size=1, max_size=9))
    def admit(self, data, more):
        self.make_room()
        name = next(self.names)
        prompt = data.draw(st.sampled_from([[], *self.ended]))[:24] + more
        self.same(lambda manager: [step.granted for step in prefill(manager, name, prompt)])
        self.tokens[name] = prompt

    @while_live
    @rule(steps=st.integers(1, 9), token=TOKEN, is_ahead=st.booleans(), asks=st.booleans())
    def decode(self, steps, token, is_ahead, asks):
        self.make_room()
        pending = []
        for _ in range(steps):
            sampled = dict.fromkeys(self.tokens, token)
            fast = self.fast.step(self.fast.rows(sampled), sampled=list(sampled.values()))
            self.plain.append(sampled)
            plain = self.plain.reserve(dict.fromkeys(sampled, 1))
            assert fast.granted == plain.granted
            for tokens in self.tokens.values():
                tokens.append(token)
            self.check_tables(fast, plain, asks)
            pending.append((fast, plain))
            self.report(pending, leave=int(is_ahead))
        self.report(pending, leave=0)

    def check_tables(self, fast, plain, asks):
        for group in (0, 1):
            table = self.fast.block_table(fast, group)
            slots = self.fast.slot_mapping(fast, group)
            assert table.shape == self.plain.block_table(plain, group).shape
            if asks:
                assert table.equal(kvref.PlainManager.block_table(self.fast, fast, group))
                assert slots.equal(kvref.PlainManager.slot_mapping(self.fast, fast, group))

    @while_live
    @rule(steps=st.integers(2, 13), token=TOKEN, is_ahead=st.booleans(), group=st.integers(0, 1))
    def decode_undisturbed(self, steps, token, is_ahead, group):
        """No call names a request until the end, so the steps are those of one `DecodeBatch`."""
        self.make_room()
        rows, pending, seen = self.fast.rows(self.tokens), [], []
        for number in range(steps):
            sampled = {name: (token + name + number) % 2 for name in self.tokens}
            fast = self.fast.step(rows, sampled=list(sampled.values()))
            self.plain.append(sampled)
            plain = self.plain.reserve(dict.fromkeys(sampled, 1))
            assert fast.granted == plain.granted
            for name, tokens in self.tokens.items():
                tokens.append(sampled[name])
            seen.append((plain.granted, self.fast.arrays(fast, group).slots.tolist()))
            pending.append((fast, plain))
            self.report(pending, leave=int(is_ahead))
        self.report(pending, leave=0)
        # A window or a state may have given up the pages of earlier steps.
        for granted, slots in seen[-1:] if self.fast.groups[group].frees_blocks else seen:
            asked = [self.fast.slots(n, group, s.start, s.stop)[0] for n, s in granted.items()]
            assert slots == asked

    def report(self, pending, leave):
        while len(pending) > leave:
            for manager, step in zip(self.managers, pending.pop(0), strict=True):
                manager.computed(step)

    @while_live
    @rule(data=st.data(), token=TOKEN)
    def revert_and_run(self, data, token):
        name = self.pick(data)
        self.tokens[name].append(token)
        for manager in self.managers:
            manager.append({name: token})
            manager.revert(manager.reserve({name: 1}))
            manager.computed(manager.reserve({name: 1}))

    @precondition(lambda self: 0 < len(self.tokens) < 4)
    @rule(data=st.data())
    def fork(self, data):
        name, child = self.pick(data), next(self.names)
        self.same(lambda manager: manager.fork(name, child))
        self.tokens[child] = self.tokens[name].copy()

    @while_live
    @rule(data=st.data())
    def release(self, data):
        self.end(self.pick(data))

    @rule()
    def compare(self):
        self.same(lambda manager: manager.take_stats())
        self.same(lambda manager: [usage.in_use for usage in manager.usage()])
        for tokens in self.ended:
            self.same(lambda manager, tokens=tokens: manager.probe_reuse(None, tokens))

    def teardown(self):
        for name in list(getattr(self, "tokens", ())):
            self.end(name)
            self.compare()


TestFastAndPlain = FastAndPlain.TestCase
TestFastAndPlain.settings = settings(
    max_examples=150, stateful_step_count=25, deadline=None, derandomize=True, database=None
)


@pytest.mark.parametrize("name", ["PlainManager", "KVCacheManager"])
def test_only_the_fast_manager_needs_the_fast_path(name):
    program = f"import sys, kvref; sys.modules['kvref.fast_path'] = None; kvref.{name}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (result.returncode == 0) == (name == "PlainManager")
