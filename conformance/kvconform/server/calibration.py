"""Finds out which canary a server serves and what it offers, before any case runs.

The only replies that are judged here are those to lone, cold requests: each is sent by itself, and
shares no prefix with another. If those are wrong the cache may be blameless, so the run gets no
verdict.
"""

import random
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from math import gcd

from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary
from kvconform.canary.families import FAMILIES, WINDOW, Family
from kvconform.canary.tables import ADAPTERS
from kvconform.canary.vocabulary import MODES_AFTER_TEXT, PAYLOADS, TEXT_MODE, mode_of, word
from kvconform.loading import LoadError
from kvconform.server.address import (
    SHORTEST_CONTEXT,
    USUAL_CONTEXT,
    Options,
    api_key,
    options_of,
    root_of,
)
from kvconform.server.client import Answer, Api, Call, Endpoint
from kvconform.server.listing import Listing, read_listing
from kvconform.server.load import SECONDS_TO_COMMIT, send_alone
from kvconform.server.subject import Feature, Fields, HitRule, Server

_COLD_REQUESTS = 24
_REPEATS = 8
_REPLY = 8
_PROMPT = WINDOW - _REPLY - 1
"""The length of a cold prompt: so short that no window slides and no prefill is chunked."""
_FORKS = (511, 301, 256, 173, 128, 93)
"""The lengths of the shared prefixes with which hits are measured.

Rounded down to any usual block size, they have that size as their greatest common divisor. Two of
them end a block, which reveals a server that always recomputes the last shared token.
"""
_CONTEXTS_IN_A_POOL = 2
_USAGE_IN_STREAMS = {"stream_options": {"include_usage": True}}
_APIS: tuple[Api, ...] = ("completions", "chat")

_WRITE_IT = "Write the model with `kvconform canary DIR`, and serve that."


def calibrate(address: str, given: Mapping[str, str], patience: float, warm_up: float) -> Server:
    """Probe the server at this address. Raises `LoadError` if it cannot be tested.

    The server may be silent for `warm_up` seconds during its first requests, and for `patience`
    seconds after those.
    """
    options = options_of(given)
    endpoint = Endpoint(root_of(address), api_key())
    listing = read_listing(endpoint, options.model, patience)
    context = _context(options, listing.context)

    probes = _Probes(endpoint, listing.base, warm_up)
    first = probes.choose_api()
    family = probes.identify_family()
    server = Server(
        endpoint,
        family,
        first.fingerprint or "unknown",
        frozenset(),
        {0: listing.base},
        context,
        options.pool or _CONTEXTS_IN_A_POOL * context,
        patience,
    )
    probes.require_room_for(server.longest)
    probes.patience = patience
    stream_fields = probes.try_streams()
    if options.aborts:
        probes.features.add("aborts")
    probes.try_choices()
    adapters = probes.try_adapters(listing, family)
    judges_hits = options.cached_tokens == "judge"
    if judges_hits:
        probes.try_cached_tokens(server.longest)
    hit_rule = None
    # A server chooses at which positions it keeps windows and states, so they promise no hit.
    if judges_hits and family.has_only_full_attention:
        hit_rule = probes.measure_hits(server.longest)
    return replace(
        server,
        features=frozenset(probes.features),
        models={0: listing.base, **adapters},
        stream_fields=stream_fields,
        judges_hits=judges_hits,
        hit_rule=hit_rule,
        warnings=tuple(filter(None, [options.note, *probes.warnings])),
    )


def _context(options: Options, listed: int | None) -> int:
    """Choose the length of a request of full size. It must fit the server's context and pool."""
    needed = options.context or SHORTEST_CONTEXT
    limits = {"context": listed, "pool": options.pool}
    for name, limit in limits.items():
        if limit and limit < needed:
            raise LoadError(f"The server's {name} has {limit} tokens, and this run needs {needed}.")
    return options.context or min(filter(None, [USUAL_CONTEXT, *limits.values()]))


def _forks(longest: int) -> list[int]:
    return [fork for fork in _FORKS if fork + 3 * _REPLY <= longest]


def _extended(call: Call) -> Call:
    return replace(call, prompt=[*call.prompt, *_words(_REPLY)])


def _words(count: int) -> list[int]:
    return [word(TEXT_MODE, random.randrange(PAYLOADS)) for _ in range(count)]


class _Probes:
    def __init__(self, endpoint: Endpoint, base: Fields, patience: float) -> None:
        self._endpoint, self._base, self.patience = endpoint, base, patience
        self._stall: Answer | None = None
        self._api: Api = "completions"
        unused_by_cases = vocabulary.STARTS[3:]
        self._starts = iter(random.sample(unused_by_cases, len(unused_by_cases)))
        self.features: set[Feature] = set()
        self.warnings: list[str] = []

    def choose_api(self) -> Answer:
        """Find the APIs that pass a prompt on unchanged, and return the first one's answer."""
        problems, answers = {}, {}
        for api in _APIS:
            call = replace(self._cold_call(), api=api)
            answers[api] = self._send(call)
            problems[api] = self._problem_with(call, answers[api])
            if answers[api].ending == "stalled":
                raise LoadError(f"The server at {self._endpoint.root} {problems[api]}")
        usable = [api for api in _APIS if not problems[api]]
        if not usable:
            lines = [f"  Its {api} API {problem}" for api, problem in problems.items()]
            raise LoadError("\n".join([f"{self._endpoint.root} serves no canary.", *lines]))
        self._api = usable[0]
        self.features.update(usable)
        return answers[self._api]

    def identify_family(self) -> Family:
        calls = [self._cold_call() for _ in range(_COLD_REQUESTS)]
        replies = [self._required_reply(call) for call in calls]
        wrong = {
            family: sum(
                len(Canary(family).wrong_tokens(call.prompt, reply))
                for call, reply in zip(calls, replies, strict=True)
            )
            for family in FAMILIES.values()
        }
        family = min(wrong, key=wrong.__getitem__)
        if wrong[family]:
            raise LoadError(self._why_wrong(wrong[family], calls[0]))
        # One second choice is allowed, as a penalty on repetition may cause it by chance.
        second_choices = sum(mode_of(reply[0]) != MODES_AFTER_TEXT[0] for reply in replies)
        if second_choices > 1:
            raise LoadError(
                f"The server samples, though it was sent `temperature: 0`: {second_choices} of "
                f"{len(replies)} replies begin with the canary's second choice. "
                "Let requests set the temperature, or make the server greedy."
            )
        return family

    def require_room_for(self, longest: int) -> None:
        call = self._cold_call(longest - _REPLY)
        answer = self._send(call)
        if answer.ending != "finished" or answer.prompt_tokens not in (None, len(call.prompt)):
            raise LoadError(
                f"Given a lone request of {longest} tokens, the server "
                f"{self._problem_with(call, answer)}\n"
                "If its context is shorter, say so with --impl-option context=TOKENS."
            )

    def try_streams(self) -> Fields:
        """Returns the fields that a streamed request should have."""
        for fields in (_USAGE_IN_STREAMS, {}):
            answer = self._send(replace(self._cold_call(more=fields), stream=True))
            if answer.ending == "finished":
                self.features.add("streams")
                return fields
        if answer.ending == "stalled" or answer.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            # The server's streams are broken rather than refused, so their cases must run and fail.
            self.features.add("streams")
        else:
            self.warnings.append(f"No case streams or aborts, as a stream gave {answer.error}")
        return {}

    def try_choices(self) -> None:
        if len(self._send(replace(self._cold_call(), choices=2)).replies) == 2:
            self.features.add("choices")

    def try_adapters(self, listing: Listing, family: Family) -> dict[int, Fields]:
        found: dict[int, Fields] = {}
        for fields in listing.adapters:
            call = replace(self._cold_call(), fields=fields)
            answer = self._send(call)
            if self._problem_with(call, answer):
                continue
            for adapter in ADAPTERS:
                if not Canary(family, adapter).wrong_tokens(call.prompt, answer.replies[0]):
                    found.setdefault(adapter, fields)
            if len(found) == len(ADAPTERS):
                self.features.add("lora")
                return found
        if listing.adapters:
            self.warnings.append(
                "The server lists LoRA adapters, but they do not answer as the canary's `lora-1` "
                "and `lora-2` do. No case uses them."
            )
        return {}

    def try_cached_tokens(self, longest: int) -> None:
        """Find out whether the server reports hits, and if so whether a salt prevents them.

        Each prompt extends the one before, as even a recurrent model can reuse such a prefix.
        """
        call = replace(self._cold_call(_forks(longest)[0]), max_tokens=1)
        if (self._send(call).cached_tokens or 0) > _PROMPT:
            self.features.add("cached_tokens")
            self.warnings.append(
                "The server reports cached tokens for a prompt that it has never seen. If those "
                "came from a prefill server, run with --impl-option cached_tokens=ignore."
            )
            return
        call = _extended(call)
        if not self._send(call, SECONDS_TO_COMMIT).cached_tokens:
            return
        self.features.add("cached_tokens")
        salted = {**call.fields, "cache_salt": secrets.token_hex(16)}
        answer = self._send(replace(_extended(call), fields=salted), SECONDS_TO_COMMIT)
        if (answer.cached_tokens or 0) > 1:
            self.warnings.append(
                "The server accepts `cache_salt` and ignores it, so no case uses salts. "
                "With --require=server_salts, that fails the run."
            )
        elif answer.ending == "finished":
            self.features.add("cache_salt")

    def measure_hits(self, longest: int) -> HitRule | None:
        """Find how the server rounds a shared prefix down to a hit. None if it reports no hit."""
        forks = _forks(longest)
        call = replace(self._cold_call(forks[0] + _REPLY), max_tokens=1)
        self._send(call)
        time.sleep(SECONDS_TO_COMMIT)
        hits = []
        for fork in forks:
            other = word(TEXT_MODE, (call.prompt[fork] + 1) % PAYLOADS)
            call = replace(call, prompt=[*call.prompt[:fork], other])
            hits.append(self._send(call).cached_tokens or 0)
        if not any(hits):
            return None
        self.features.add("reuse")
        size = gcd(*hits)
        recomputed = [(fork - hit) // size for fork, hit in zip(forks, hits, strict=True)]
        return HitRule(granularity=size, recomputed_blocks=max(0, *recomputed))

    def _cold_call(self, length: int = _PROMPT, more: Fields | None = None) -> Call:
        """A call whose prompt has a new first token, and so shares no prefix with any other."""
        fields = {**self._base, **(more or {})}
        return Call([next(self._starts), *_words(length - 1)], _REPLY, fields, self._api)

    def _send(self, call: Call, pause: float = 0) -> Answer:
        """Once a call has stalled no more are sent, as each might take as long."""
        answer = self._stall or send_alone(self._endpoint, call, self.patience, pause)
        self._stall = answer if answer.ending == "stalled" else None
        return answer

    def _required_reply(self, call: Call) -> list[int]:
        answer = self._send(call)
        if answer.ending != "finished" or not answer.length:
            problem = self._problem_with(call, answer)
            raise LoadError(f"Given a lone, cold request, the server {problem}")
        return answer.replies[0]

    def _problem_with(self, call: Call, answer: Answer) -> str:
        """Why this is not a canary's answer, in words that follow "the server". Empty if it is."""
        if answer.ending == "stalled":
            return f"gave no answer within {self.patience:g} s (see --load-timeout)."
        if answer.ending != "finished":
            return f"failed with {answer.error}"
        reply: Sequence[int] = answer.replies[0] if answer.replies else ()
        if not any(token in vocabulary.WORDS for token in reply):
            text = self._endpoint.quote(answer.texts.get(0, ""))
            return f"replied {text!r}, so it serves another model. {_WRITE_IT}"
        if answer.prompt_tokens not in (None, len(call.prompt)):
            return (
                f"counted {answer.prompt_tokens} tokens in a prompt of {len(call.prompt)}. "
                "It serves another model, or adds to prompts, or cuts them."
            )
        return ""

    def _why_wrong(self, wrong: int, call: Call) -> str:
        total = _COLD_REQUESTS * _REPLY
        lines = [
            "The server's replies to lone, cold requests are wrong, so its cache cannot be judged. "
            f"Even for the canary family that fits best, {wrong} of their {total} tokens are wrong."
        ]
        if len({tuple(self._required_reply(call)) for _ in range(_REPEATS)}) > 1:
            lines.append("The same prompt gets different replies. Perhaps the server samples.")
        lines.append(
            "The usual cause is that the KV cache or the weights are quantised to fewer than 8 "
            "bits. Otherwise it serves another model, such as the canary of another release of "
            "kvconform, or a kernel is wrong."
        )
        return "\n".join(lines)
