"""Needs mlx-lm: `nox -s backends -- mlx-lm` runs it."""

import pytest

CACHES = "mlx_lm.models.cache"
SERVER = "mlx_lm.server:ResponseGenerator"
FETCH = f"{CACHES}:LRUPromptCache.fetch_nearest_cache"
# For each stage: a story that catches its bug, a function, and the edit to make there.
BUGS = {
    "lookup": (
        "pool_turns_over_many_times",
        FETCH,
        "len(result.longer) - prefix",
        "len(result.longer) - prefix + 1",
    ),
    "key of a prompt": (
        "thue_morse_prompts_do_not_collide",
        f"{SERVER}._generate",
        "cache_key[:],",
        "cache_key[1:],",
    ),
    "key of a reply": (
        "pool_turns_over_many_times",
        f"{SERVER}._generate",
        "r.all_tokens[:],",
        "r.all_tokens[:-1],",
    ),
    "key of an image": (
        "images_behind_equal_placeholders",
        f"{SERVER}._serve_single",
        "vision.cache_key if vision is not None else prompt[:]",
        "prompt[:]",
    ),
    "batch": (
        "twins_start_in_one_batch",
        f"{CACHES}:BatchKVCache.extract",
        "self.left_padding.tolist()[idx]",
        "0",
    ),
}


@pytest.mark.parametrize("stage", BUGS)
def test_a_bug_in_any_stage_is_caught(engine, stage):
    engine("mlx-lm").check_that_a_bug_is_caught(*BUGS[stage])


def test_a_fix_of_the_key_turns_its_known_failures_green(engine):
    key = "self.model_provider.model_key, cache_key, cache"
    only_with_kv = "self.model_provider.model_key, cache_key[: cache[0].offset], cache"
    fix = f"{SERVER}._serve_single", (key, only_with_kv)
    engine("mlx-lm").check_that_a_fix_is_seen("key_has_a_token_without_kv.py", fix)


def test_a_fix_of_exact_hits_turns_their_known_failures_green(engine):
    exact = "return copy.deepcopy(cache_entry.prompt_cache), []"
    leaves_a_token = """cache = copy.deepcopy(cache_entry.prompt_cache)
            if trim_prompt_cache(cache, 1):
                return cache, tokens[-1:]
            cache, rest = self.fetch_nearest_cache(model, tokens[:-1]) if tokens[1:] else (None, [])
            return cache, [*rest, tokens[-1]]"""
    fix = FETCH, (exact, leaves_a_token)
    engine("mlx-lm").check_that_a_fix_is_seen("exact_hit_ends_the_server.py", fix)
