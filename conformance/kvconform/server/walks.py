"""Random loads: clients that fork, extend, cut, edit and repeat each other's prompts."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from kvconform.driver.fingerprints import digest
from kvconform.ops.stable_random import StableRandom
from kvconform.server.case import ServerCase
from kvconform.server.playing import size_of
from kvconform.server.prompts import QUESTION, asking, cut, reply, sweep_length, text
from kvconform.server.scenario import Prompt, Request, length_of
from kvconform.server.subject import Server

_REQUESTS = 24
_CLIENTS = (1, 3, 6)
_THOROUGH_ROUNDS = 10
_RECENT = 8
_USUAL_LENGTH = 220


def walk_cases() -> Iterator[ServerCase]:
    for number in range(_THOROUGH_ROUNDS):
        for clients in _CLIENTS:
            name = f"random_load[clients={clients},round={number}]"
            scenarios = partial(_one_load, name, clients)
            yield ServerCase(name, ("SERVE-1",), scenarios, is_thorough=number > 0)


def exploration_case(name: str, seconds: float) -> ServerCase:
    return ServerCase(name, ("SERVE-1",), partial(_loads_for, name, seconds), is_asked_for=True)


def _one_load(name: str, clients: int, server: Server, seed: int) -> list[list[Request]]:
    return [_RandomLoad(server, _random(name, seed), clients).requests()]


def _loads_for(name: str, seconds: float, server: Server, seed: int) -> Iterator[list[Request]]:
    deadline, random = time.monotonic() + seconds, _random(name, seed)
    while time.monotonic() < deadline:
        yield _RandomLoad(server, random, random.pick([*_CLIENTS, 12])).requests()


def _random(name: str, seed: int) -> StableRandom:
    return StableRandom(digest(name, seed))


class _RandomLoad:
    def __init__(self, server: Server, random: StableRandom, clients: int) -> None:
        self._server, self._random, self._clients = server, random, clients
        self._requests: list[Request] = []

    def requests(self) -> list[Request]:
        while len(self._requests) < _REQUESTS:
            request = self._draw(f"r{len(self._requests)}")
            if size_of(request) <= self._server.longest:
                self._requests.append(request)
        return self._requests

    def _draw(self, name: str) -> Request:
        random, features = self._random, self._server.features
        earlier = random.pick(self._requests[-_RECENT:]) if self._requests else None
        if earlier and random.chance(0.85):
            prompt = self._from_earlier(earlier, name)
            own = earlier.model_dump(include={"salt", "adapter", "conversation"})
        else:
            longest = self._server.longest if random.chance(0.15) else _USUAL_LENGTH
            prompt = asking(name, 3 + random.below(longest))
            own = {"conversation": name} if random.chance(0.5) else {}
        if "cache_salt" in features and random.chance(0.15):
            own["salt"] = random.pick([None, "x", "y"])
        if "lora" in features and random.chance(0.15):
            own["adapter"] = random.pick([0, 1, 2])
        max_tokens = sweep_length(prompt) + random.below(12)
        own |= self._form(max_tokens)
        return Request(
            name=name, prompt=prompt, max_tokens=max_tokens, beside=self._clients - 1, **own
        )

    def _from_earlier(self, earlier: Request, name: str) -> Prompt:
        random = self._random
        whole = earlier.prompt + reply(earlier.max_tokens or 0)
        at = 2 + random.below(length_of(whole) - 1)
        if random.chance(0.4):
            at = max(2, at // 16 * 16 + random.pick([-1, 0, 1]))
        tail = text(name, random.below(40)) + QUESTION
        first, *rest = earlier.prompt
        moves = {
            "repeat": earlier.prompt,
            "go on": whole,
            "turn": whole + tail,
            "fork": cut(whole, at) + tail,
            "cut": cut(whole, at),
            "edit": (*text(name, random.pick([1, 16])), first, *rest),
            "delete": (first.model_copy(update={"skip": first.skip + 16}), *rest),
        }
        return moves[random.pick([*moves, "turn", "fork"])]

    def _form(self, max_tokens: int) -> dict[str, Any]:
        """Draw how a request is sent: its API, streaming, abort and number of choices."""
        random, features = self._random, self._server.features
        form: dict[str, Any] = {}
        if "chat" in features and random.chance(0.2):
            form["api"] = "chat"
        if "streams" in features and random.chance(0.5):
            form["stream"] = True
            if random.chance(0.3) and "aborts" in features:
                form["abort_after"] = random.below(max_tokens)
        elif "choices" in features and random.chance(0.1):
            form["choices"] = 2
        return form
