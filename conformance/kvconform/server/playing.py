"""Plays a scenario on a server."""

import secrets
import time
from collections.abc import Container
from dataclasses import dataclass

from kvconform.canary.checksum import Canary
from kvconform.server.client import Call
from kvconform.server.load import SECONDS_TO_COMMIT, Exchange, send_all, send_alone
from kvconform.server.prompts import Texts, asking, sweep_length
from kvconform.server.scenario import Request, length_of
from kvconform.server.subject import Server

FULL_SIZE = "(full size)"
"""The name of the request that ends a load. No request of a scenario can have it."""
_SHORT_REPLY = 5
_SECONDS_BETWEEN_TRIES = 0.5


@dataclass(frozen=True)
class Played:
    request: Request
    exchange: Exchange

    @property
    def scope(self) -> tuple[str | None, int]:
        return self.request.salt, self.request.adapter


def play(server: Server, requests: list[Request], late: Container[str] = ()) -> list[Played]:
    """Send the requests, and return those that were sent, each with its answer.

    If any of them is aborted or concurrent, a request of full size follows them. Each request that
    `late` names is sent after a pause, in which the server can commit the KV of earlier ones.
    """
    if any(request.beside or request.abort_after is not None for request in requests):
        requests = [*requests, _request_of_full_size(server)]
    texts, tag = Texts(), secrets.token_hex(8)
    played = [Played(request, _exchange(server, request, texts, tag)) for request in requests]
    for each in played:
        each.exchange.pause = SECONDS_TO_COMMIT if each.request.name in late else 0
    send_all(server.endpoint, [each.exchange for each in played], server.patience)
    return [each for each in played if each.exchange.answer.ending != "unsent"]


def is_serving(server: Server) -> bool:
    """Whether the server finishes a short request. A crashed one is given time to restart."""
    deadline = time.monotonic() + server.patience
    request = Request(name="ping", prompt=asking("ping", 8))
    while (seconds := deadline - time.monotonic()) > 0:
        call = _exchange(server, request, Texts(), "").call
        if send_alone(server.endpoint, call, seconds).ending == "finished":
            return True
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return False


def size_of(request: Request) -> int:
    """The number of tokens in a request's prompt and reply together."""
    return length_of(request.prompt) + _max_tokens(request)


def _request_of_full_size(server: Server) -> Request:
    """The request only tests that the server has room, so its reply is too short for a sweep."""
    prompt = asking("full-size", server.longest - _SHORT_REPLY)
    return Request.model_construct(name=FULL_SIZE, prompt=prompt, max_tokens=_SHORT_REPLY)


def _max_tokens(request: Request) -> int:
    return request.max_tokens or sweep_length(request.prompt)


def _exchange(server: Server, request: Request, texts: Texts, tag: str) -> Exchange:
    """`tag` keeps salts and conversations apart from those of earlier scenarios and replays."""
    fields = dict(server.models[request.adapter])
    if request.salt:
        fields["cache_salt"] = f"{tag}-{request.salt}"
    if request.stream:
        fields |= server.stream_fields
    call = Call(
        texts.tokens_of(request, Canary(server.family, request.adapter)),
        _max_tokens(request),
        fields,
        request.api or server.api,
        request.stream,
        request.choices,
        f"{tag}-{request.conversation}" if request.conversation else "",
    )
    return Exchange(call, request.beside, request.after_tokens, request.abort_after)
