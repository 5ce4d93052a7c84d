"""Without `--capacity`, the pool is sized by the distinct tokens, and yet nothing is evicted."""

import random
from dataclasses import replace
from itertools import count

from kvconform.adapters import kvref
from kvconform.perf.workloads import settings


def test_pool_is_sized_by_the_distinct_tokens(reused, monkeypatch):
    monkeypatch.setattr(settings, "MOST_BLOCKS", 1000)
    trace = [{"input_length": 200, "hash_ids": [1]}] * 20
    assert reused(trace, "--tokens-per-block=1") == 19 * 199


def test_pool_grows_for_a_manager_that_caches_more_than_that(command, monkeypatch):
    # The manager caches a new copy of the short prompt each time, which could evict the long one.
    admit, unused = kvref.Manager.admit, count(1000)

    def admit_as_new(manager, request):
        if len(request.tokens) == 50:
            request = replace(request, tokens=[next(unused), *request.tokens[1:]])
        return admit(manager, request)

    monkeypatch.setattr(kvref.Manager, "admit", admit_as_new)
    trace = [{"input_length": length, "hash_ids": [length]} for length in [100, *[50] * 20, 100]]
    result = command("simulate", trace, "--tokens-per-block=1", "--json")
    assert (result["requests"], result["reused_tokens"]) == (22, 99)


def test_ceiling_is_the_longest_prefix_that_an_earlier_prompt_has(command):
    draw = random.Random(0)
    trace, prefixes, expected = [], {""}, 0
    for _ in range(200):
        ids = draw.choices("ab", k=draw.randint(1, 9))
        length = 4 * len(ids) - draw.randrange(4)
        text = "".join(4 * name for name in ids)[:length]
        expected += max(end for end in range(length) if text[:end] in prefixes)
        prefixes.update(text[:end] for end in range(length + 1))
        trace.append({"input_length": length, "hash_ids": ids, "block_size": 4})
    result = command("simulate", trace, "--tokens-per-block=4", "--json")
    assert result["ceiling_tokens"] == result["reused_tokens"] == expected
