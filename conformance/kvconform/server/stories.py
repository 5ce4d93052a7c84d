"""The written cases for a server. Each is a list of requests, and the checks judge every one.

The server's block size is not known, so stories try every length up to the usual sizes, and each
side of the larger ones.
"""

from kvconform.canary.families import WINDOW
from kvconform.server.client import Api
from kvconform.server.prompts import (
    QUESTION,
    answered,
    asking,
    fork,
    opening,
    reply,
    sweep_length,
    text,
)
from kvconform.server.registry import Requests, story
from kvconform.server.scenario import length_of
from kvconform.server.subject import Server
from kvconform.server.traffic import MOST_BESIDE, ask, crowd, fillers, stream

_SHORT = 72
"""A prompt length that goes past a block of 64, and that a reply of five tokens still sweeps."""


# One request at a time.


@story("SERVE-1")
def prompt_that_shares_nothing(server: Server) -> Requests:
    """The prompt outgrows a window and several blocks. Calibration checks only shorter ones."""
    yield ask("cold", asking("a", 150), start=2)


@story("SERVE-1", quick=True, api=["completions", "chat"], form=["whole", "streamed"])
def repeated_prompt(server: Server, api: Api, form: str) -> Requests:
    for name in ("cold", "warm"):
        yield ask(name, asking("a", _SHORT), api=api, stream=form == "streamed")


@story("SERVE-1", quick=True)
def prompt_of_full_size(server: Server) -> Requests:
    """If the server chunks any prefill, it chunks this one."""
    prompt = asking("a", server.longest - sweep_length(asking("a", server.longest)))
    yield ask("cold", prompt)
    yield ask("warm", prompt)
    yield ask("fork", fork(prompt, server.longest // 3, "b", tail=server.longest // 3))


@story("SERVE-1")
def long_reply_is_read_again(server: Server) -> Requests:
    prompt = asking("a", 40)
    yield ask("first", prompt, max_tokens=150)
    yield ask("again", prompt + reply(150) + QUESTION)


@story("SERVE-1", quick=True, order=["falling", "rising"])
def fork_at_every_position(server: Server, order: str) -> Requests:
    """The first prompt comes again now and then, as a fork may have written into its pages."""
    prompt = asking("a", _SHORT)
    yield ask("first", prompt)
    for at in sorted(range(1, _SHORT), reverse=order == "falling"):
        yield ask(f"fork-{at}", fork(prompt, at, f"b{at}"))
        if at % 7 == 0:
            yield ask(f"first-again-{at}", prompt)


@story("SERVE-1", edge=[128, 256, 512])
def fork_at_the_edge_of_a_large_block(server: Server, edge: int) -> Requests:
    prompt = asking("a", edge + 20)
    yield ask("first", prompt)
    for at in (edge + 1, edge, edge - 1):
        yield ask(f"fork-{at}", fork(prompt, at, f"b{at}"))
    yield ask("first-again", prompt)


@story("SERVE-1", order=["falling", "rising"])
def prompt_ends_at_every_position(server: Server, order: str) -> Requests:
    """In falling order each prompt is cached whole, yet its last token must be computed."""
    for length in sorted(range(2, _SHORT), reverse=order == "falling"):
        yield ask(f"ends-{length}", opening("a", length))


@story("SERVE-1", quick=True, back=[3, WINDOW // 2, WINDOW, 2 * WINDOW])
def fork_behind_the_end_of_a_reply(server: Server, back: int) -> Requests:
    """The window or the state at the fork may be gone. Each fork has a first prompt of its own."""
    for offset in (-1, 0, 1):
        prompt = asking(f"a{offset}", 110)
        whole = answered(prompt)
        yield ask(f"first{offset + 1}", prompt)
        at = length_of(whole) - back + offset
        yield ask(f"fork-{at}", fork(whole, at, f"b{offset}"))


@story("SERVE-1", quick=True, change=["edit", "delete", "insert", "swap"])
def same_words_after_another_beginning(server: Server, change: str) -> Requests:
    """Blocks further on have the same tokens as cached ones, and other keys and values."""
    yield ask("first", text("a", 200) + QUESTION)
    for at, size in ((0, 1), (15, 16), (31, 32), (40, 16)):
        before, new = text("a", at), text(f"b{at}", size)
        changed = {
            "edit": before + new + text("a", 200 - at - size, skip=at + size),
            "delete": before + text("a", 200 - at - size, skip=at + size),
            "insert": before + new + text("a", 200 - at, skip=at),
            "swap": before
            + text("a", size, skip=at + size)
            + text("a", size, skip=at)
            + text("a", 200 - at - 2 * size, skip=at + 2 * size),
        }
        yield ask(f"changed-at-{at + 1}", changed[change] + QUESTION)


@story("SERVE-5", needs=["reuse"], quick=True)
def shared_prefix_is_reused(server: Server) -> Requests:
    for length in (33, 64, 65, 130, 200):
        prompt = asking(f"a{length}", length)
        yield ask(f"first-{length}", prompt, max_tokens=1)
        yield ask(f"again-{length}", prompt, max_tokens=2)
        yield ask(f"longer-{length}", prompt + text("b", 9), max_tokens=1)
        yield ask(f"fork-{length}", fork(prompt, length - 3, "c"), max_tokens=1)


@story("SERVE-4", needs=["cached_tokens"])
def hit_ends_where_prompts_differ(server: Server) -> Requests:
    for at in (130, 127, 66, 63, 33, 31, 17, 15):
        edited = opening("a", at) + text(f"b{at}", 1) + text("a", 140 - at, skip=at)
        yield ask(f"edited-at-{at}", edited, max_tokens=1)


# Conversations.


@story("SERVE-1", quick=True, talks=[1, 3])
def conversation(server: Server, talks: int) -> Requests:
    """The conversations share a system prompt, and take turns."""
    histories = {f"talk{n}": opening("system", 35) for n in range(talks)}
    for turn, words in enumerate((9, 1, 16, 23)):
        for name, history in histories.items():
            prompt = history + text(f"{name}-{turn}", words) + QUESTION
            yield ask(f"{name}-turn{turn}", prompt, conversation=name)
            histories[name] = answered(prompt)


@story("SERVE-1", kept=["none", "part", "all_but_one", "all"])
def turn_keeps_some_of_the_reply(server: Server, kept: str) -> Requests:
    """A reply's last token has no KV. The replies end on each side of the edges of blocks."""
    for end in (31, 32, 33, 64, 65):
        prompt = asking(f"a{end}", end - 12)
        count = {"none": 0, "part": 5, "all_but_one": 11, "all": 12}[kept]
        yield ask(f"first-{end}", prompt, max_tokens=12, conversation=f"c{end}")
        yield ask(f"turn-{end}", fork(prompt + reply(count), end, "b"), conversation=f"c{end}")


@story("SERVE-1")
def conversation_returns_to_an_earlier_turn(server: Server) -> Requests:
    prompts = [asking("a", 40)]
    for turn in range(3):
        prompts.append(answered(prompts[-1]) + text(f"b{turn}", 20) + QUESTION)
    for step, turn in enumerate((0, 1, 2, 3, 1, 3, 0, 2)):
        yield ask(f"step{step}-turn{turn}", prompts[turn], conversation="talk")


@story("SERVE-1", seen=[1, 20])
def turns_overlap(server: Server, seen: int) -> Requests:
    """The next turn comes while the reply that it quotes is still being generated."""
    prompt = asking("a", 50)
    yield stream("first", prompt, max_tokens=80, conversation="talk")
    following = prompt + reply(30) + text("b", 5) + QUESTION
    yield stream("second", following, after_tokens=seen, conversation="talk")
    yield ask("third", prompt + reply(80) + QUESTION, conversation="talk")


# Salts, adapters and choices.


@story("SERVE-6", needs=["cache_salt"], quick=True)
def salts_share_nothing(server: Server) -> Requests:
    for step, salt in enumerate((None, "x", "x", "y", "xx", "X", "x" * 64, "x" * 63 + "y", None)):
        yield ask(f"step{step}", asking("a", 140), salt=salt, max_tokens=2)
    yield ask("salted-first", asking("b", 140), salt="x", max_tokens=2)
    yield ask("unsalted-later", asking("b", 140), max_tokens=2)


@story("SERVE-6", needs=["lora"], quick=True, order=["in_turn", "at_once"])
def adapters_share_nothing(server: Server, order: str) -> Requests:
    beside = MOST_BESIDE if order == "at_once" else 0
    for step, adapter in enumerate((0, 1, 1, 2, 1, 0, 2)):
        yield ask(f"step{step}", asking("a", 140), adapter=adapter, beside=beside)


@story("SERVE-6", needs=["lora"])
def adapters_share_nothing_after_other_prompts(server: Server) -> Requests:
    """The fillers may push the first prompt to a lower tier, whose lookup may ignore adapters."""
    prompt = asking("a", 200)
    yield ask("first", prompt, adapter=1)
    yield from fillers(server)
    for adapter in (2, 0, 1):
        yield ask(f"again-on-{adapter}", prompt, adapter=adapter)


@story("SERVE-6", needs=["lora"])
def adapters_share_nothing_once_the_second_is_in_use(server: Server) -> Requests:
    """A server may forget its cache only when the adapter changes, and a lower tier not at all."""
    prompt = asking("a", 100)
    yield ask("first", prompt, adapter=1)
    for number in range(6):
        yield ask(f"other{number}", asking(f"b{number}", 20), adapter=2)
    yield ask("again", prompt, adapter=2)


@story("SERVE-6", needs=["cache_salt"])
def salts_share_nothing_after_other_prompts(server: Server) -> Requests:
    prompt = asking("a", 200)
    yield ask("first", prompt, salt="x")
    yield from fillers(server)
    for step, salt in enumerate(("y", None, "x")):
        yield ask(f"again{step}", prompt, salt=salt)


@story("SERVE-1", needs=["choices"], quick=True, form=["whole", "streamed"])
def choices_share_their_prompt(server: Server, form: str) -> Requests:
    """After a word of text the canary has two tokens to choose from, so the choices differ."""
    for length in (32, 33, 47):
        prompt = opening(f"a{length}", length)
        yield ask(f"choices-{length}", prompt, choices=4, max_tokens=20, stream=form == "streamed")
        yield ask(f"again-{length}", prompt + reply(6) + QUESTION)


# Several requests at a time.


@story("SERVE-1", quick=True, prompts=["same", "forked", "nested"])
def prompts_arrive_together(server: Server, prompts: str) -> Requests:
    """A request may hit pages that another has been given and has yet to write."""
    prompt = asking("a", 200)
    for n, at in enumerate((199, 192, 129, 128, 70, 15)):
        own = {
            "same": prompt,
            "forked": fork(prompt, at, f"b{n}"),
            "nested": fork(prompt, at, "", 0),
        }
        yield stream(f"twin{n}", own[prompts])
    yield ask("afterwards", prompt)


@story("SERVE-1")
def long_prompt_arrives_while_others_decode(server: Server) -> Requests:
    long = asking("long", server.longest // 2)
    for n in range(2):
        yield stream(f"decoding{n}", asking(f"a{n}", 30 + n), max_tokens=90)
    yield stream("long", long, after_tokens=2)
    yield stream("fork", fork(long, server.longest // 3, "b"))


@story("SERVE-1")
def shared_prefix_outlives_its_first_owner(server: Server) -> Requests:
    prompt = asking("a", 130)
    yield stream("owner", prompt, max_tokens=12)
    yield stream("sharer", fork(prompt, 128, "b"), max_tokens=100, after_tokens=1)
    for filler in fillers(server):
        yield filler.model_copy(update={"beside": 1})


# Too much for the pool.


@story("SERVE-1", quick=True)
def prompts_return_after_eviction(server: Server) -> Requests:
    """A server with a lower tier or a connector loads the evicted prompts from there."""
    prompts = [asking(f"a{n}", n) for n in (65, 130, 200, server.longest * 3 // 5)]
    for n, prompt in enumerate(prompts):
        yield ask(f"first{n}", prompt, max_tokens=3)
    yield from fillers(server)
    for n, prompt in enumerate(prompts):
        yield ask(f"fork{n}", fork(prompt, length_of(prompt) * 2 // 3, "b"))
        yield ask(f"again{n}", prompt)


@story("SERVE-1")
def oldest_prompt_is_extended_in_a_full_pool(server: Server) -> Requests:
    """The pages that the prompt hits are next to be evicted, just as its new tokens need room."""
    oldest = opening("a", server.longest // 4 + 5)
    yield ask("oldest", oldest, max_tokens=2)
    count = max(1, 3 * server.pool // server.longest)
    length = (server.pool - length_of(oldest) - 64) // count
    for n in range(count):
        yield ask(f"filler{n}", opening(f"filler{n}", max(2, length)), max_tokens=1)
    yield ask("extended", oldest + text("b", server.longest // 2) + QUESTION)


@story("SERVE-1")
def evicted_prompt_returns_to_several_at_once(server: Server) -> Requests:
    """Three requests may wait for the same load from a lower tier, and one of them is aborted."""
    prompt = asking("a", server.longest * 3 // 5)
    yield ask("first", prompt, max_tokens=3)
    yield from fillers(server)
    yield stream("leaves", prompt, beside=0, abort_after=0)
    yield stream("again", prompt)
    yield stream("fork", fork(prompt, server.longest // 4, "b"))


@story("SERVE-2", "SERVE-1")
def replies_outgrow_the_pool(server: Server) -> Requests:
    yield from crowd(server)


@story("SERVE-2", "SERVE-1", newcomer=["cold", "with_a_hit"])
def newcomer_meets_a_full_pool(server: Server, newcomer: str) -> Requests:
    """The newcomer has to wait, and must take no page from the running requests."""
    cached = opening("cached", server.longest // 4)
    yield ask("cached", cached, max_tokens=2)
    # The holders' prompts fill the pool, except for the cached pages if those are to be hit.
    has_a_hit = newcomer == "with_a_hit"
    held = server.pool - length_of(cached) if has_a_hit else server.pool
    count = min(MOST_BESIDE, max(2, 2 * server.pool // server.longest))
    length = min(held // count, server.longest * 2 // 3)
    for n in range(count):
        yield stream(f"holder{n}", asking(f"a{n}", length - 15), max_tokens=max(72, length // 15))
    beginning = cached if has_a_hit else ()
    prompt = beginning + text("b", server.longest // 4) + QUESTION
    yield stream("newcomer", prompt, after_tokens=1)


# The rest come last, as they are the likeliest to stop a server.


@story("SERVE-3", "SERVE-1", quick=True, tokens=[0, 1, 17])
def aborted_prompt_comes_again(server: Server, tokens: int) -> Requests:
    for length in (64, 150):
        prompt = asking(f"a{length}", length)
        yield stream(f"aborted-{length}", prompt, beside=0, max_tokens=60, abort_after=tokens)
        yield ask(f"again-{length}", prompt)
        yield ask(f"turn-{length}", prompt + reply(25) + QUESTION)


@story("SERVE-3", "SERVE-1", tokens=[0, 2])
def one_of_two_twins_is_aborted(server: Server, tokens: int) -> Requests:
    prompt = asking("a", server.longest // 2)
    yield stream("aborted", prompt, abort_after=tokens)
    yield stream("twin", prompt)
    yield ask("again", prompt)


@story("SERVE-3", "SERVE-1")
def long_prompt_is_aborted_in_prefill(server: Server) -> Requests:
    """The next request must not hit pages that the aborted one was given and never computed."""
    length = server.longest * 3 // 4
    for n in range(4):
        yield stream(f"aborted{n}", asking(f"a{n}", length), beside=0, abort_after=0)
        if n % 2:
            yield ask(f"again{n}", asking(f"a{n}", length))


@story("SERVE-3")
def many_requests_are_aborted(server: Server) -> Requests:
    """Together the requests have held the whole pool, so a leak of their pages leaves none."""
    for n, filler in enumerate(fillers(server)):
        yield stream(filler.name, filler.prompt, beside=1, max_tokens=40, abort_after=n % 3)


@story("SERVE-1", "SERVE-2", quick=True, generated=[1, 12], kept=["all_but_one", "all"])
def prompt_is_exactly_what_was_cached(server: Server, generated: int, kept: str) -> Requests:
    """The whole prompt may be cached, so the server has to compute its last token again."""
    for end in (32, 33, 45):
        prompt = asking(f"a{end}", end - generated)
        yield ask(f"first-{end}", prompt, max_tokens=generated)
        yield ask(f"goes-on-{end}", prompt + reply(generated if kept == "all" else generated - 1))


@story("SERVE-3")
def requests_are_aborted_after_preemption(server: Server) -> Requests:
    """Each request asks for all the tokens that fit, so that none finishes before its abort."""
    for request in crowd(server):
        most = server.longest - length_of(request.prompt)
        yield request.model_copy(update={"abort_after": request.max_tokens, "max_tokens": most})


@story("SERVE-1")
def prompts_differ_in_their_first_token(server: Server) -> Requests:
    """Not every model has a BOS token. The requests queue, so each server slot sees both."""
    for start, length in ((0, 100), (1, 40)):
        for n in range(12):
            prompt = asking(f"a{start}-{n}", length)
            yield ask(f"start{start}-{n}", prompt, start=start, max_tokens=5, beside=7)
