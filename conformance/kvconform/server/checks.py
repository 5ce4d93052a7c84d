"""Holds what a server has answered to the spec's chapter "Servers"."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvconform.canary import vocabulary
from kvconform.canary.checksum import Canary, WrongToken
from kvconform.checks.model.ledger import common_length
from kvconform.results import Finding
from kvconform.server.playing import FULL_SIZE, Played, play
from kvconform.server.scenario import Request
from kvconform.server.subject import Server

_SHARED_BY_CHANCE = 5
"""A hit of up to this many tokens may come from an earlier scenario that began the same way."""
_MOST_LISTED = 5
_ORDER = ("SERVE-6", "SERVE-1", "SERVE-4", "SERVE-2", "SERVE-3", "SERVE-5")
"""The order of a case's violations, causes first. It keeps timing from picking the clause shown."""


@dataclass(frozen=True)
class Violation:
    request: str
    finding: Finding


def violations_of(server: Server, requests: list[Request]) -> list[Violation]:
    """Send the requests, and return the violations in the server's answers.

    A lost hit counts only if it is lost again in a second try, with a pause before its request.
    """
    found = _violations_in(server, play(server, requests))
    if not found or found[0].finding.clause != "SERVE-5":
        return found
    late = {violation.request for violation in found}
    again = _violations_in(server, play(server, requests, late))
    return [each for each in again if each.finding.clause != "SERVE-5" or each.request in late]


def _violations_in(server: Server, played: Sequence[Played]) -> list[Violation]:
    found = [
        Violation(each.request.name, finding)
        for index, each in enumerate(played)
        for finding in _Judge(server, played, index).findings()
    ]
    return sorted(found, key=lambda violation: _ORDER.index(violation.finding.clause))


class _Judge:
    """Judges the answer to one request, given all the requests of its scenario."""

    def __init__(self, server: Server, played: Sequence[Played], index: int) -> None:
        self._server, self._played, self._index = server, played, index
        self._own = played[index]
        self._call, self._answer = self._own.exchange.call, self._own.exchange.answer

    def findings(self) -> Iterator[Finding]:
        wrong = list(self._wrong_tokens())
        yield from wrong
        if not wrong:  # A wrong token may be one that ends the reply.
            yield from self._bad_ending()
        # Servers count the hits of several choices in several ways.
        if self._server.judges_hits and self._call.choices == 1:
            yield from self._long_hit()
            yield from self._short_hit()

    def _wrong_tokens(self) -> Iterator[Finding]:
        canary = Canary(self._server.family, self._own.request.adapter)
        for choice, reply in enumerate(self._answer.replies):
            if wrong := canary.wrong_tokens(self._call.prompt, reply[: self._call.max_tokens]):
                first = wrong[0]
                which = f"choice {choice}" if self._call.choices > 1 else "the reply"
                details = {
                    "token": f"{first.index} of {which}, the first of {len(wrong)} wrong ones",
                    "expected": f"token {first.expected}",
                    "found": _shown(first.found),
                    "read": _misread(first),
                }
                yield self._finding("SERVE-1", "has a wrong token in its reply", details)

    def _bad_ending(self) -> Iterator[Finding]:
        answer, call = self._answer, self._call
        clause = "SERVE-3" if self._own.request.name == FULL_SIZE else "SERVE-2"
        lengths = [len(reply) for reply in answer.replies]
        if answer.ending == "stalled":
            silence = f"nothing came from the server for {self._server.patience:g} s"
            details = {"found": f"{answer.length} tokens, and then {silence} (see --timeout)"}
            details["last error"] = answer.error
            yield self._finding(clause, "never ends", details)
        elif answer.ending == "failed":
            yield self._finding(clause, "ends with an error", {"found": answer.error})
        elif answer.ending == "finished" and lengths != [call.max_tokens] * call.choices:
            expected = ", ".join([str(call.max_tokens)] * call.choices)
            found = ", ".join(map(str, lengths or [0]))
            details = {"expected": f"{expected} tokens", "found": f"{found} tokens"}
            yield self._finding(clause, "has a reply of the wrong length", details)

    def _long_hit(self) -> Iterator[Finding]:
        hit = self._answer.cached_tokens or 0
        if hit <= _SHARED_BY_CHANCE:
            return
        sharers = self._sharers()
        most = max((n for other, n in sharers if other.scope == self._own.scope), default=0)
        if hit <= most:
            return
        details = {"expected": f"at most {most} cached tokens", "found": f"{hit}"}
        if any(shared >= hit for _, shared in sharers):
            yield self._finding("SERVE-6", "has a hit across salts or adapters", details)
        else:
            yield self._finding("SERVE-4", "has a hit on tokens that nobody has sent", details)

    def _short_hit(self) -> Iterator[Finding]:
        rule, call = self._server.hit_rule, self._call
        # Calibration has seen `cached_tokens` only on the default API, and not in a stream.
        is_reported = call.api == self._server.api and not call.stream
        if not (rule and is_reported and self._follows_a_lone_request()):
            return
        before = self._played[self._index - 1].exchange.call.prompt
        # A prompt's last token is always computed, and a server need not have kept it.
        shared = common_length(call.prompt[:-1], before[:-1])
        hit = self._answer.cached_tokens or 0
        if 2 * shared >= len(call.prompt) and hit < rule.hit_for(shared):
            details = {"expected": f"at least {rule.hit_for(shared)} cached tokens"}
            details["found"] = f"{hit}"
            yield self._finding("SERVE-5", "misses what the request before it computed", details)

    def _follows_a_lone_request(self) -> bool:
        """Whether nothing at all has run between the request before this one, and this one."""
        if self._index == 0 or self._follows_an_abort():
            return False
        before = self._played[self._index - 1]
        pair = [before.exchange, self._own.exchange]
        are_plain = all(x.answer.ending == "finished" and x.call.choices == 1 for x in pair)
        have_company = any(x.overlaps(other.exchange) for x in pair for other in self._played)
        return are_plain and not have_company and before.scope == self._own.scope

    def _follows_an_abort(self) -> bool:
        """Whether an earlier request was aborted. The server may still be working on that one."""
        return any(x.exchange.answer.ending == "aborted" for x in self._played[: self._index])

    def _sharers(self) -> list[tuple[Played, int]]:
        """How many of the prompt's tokens each other request may have computed, most first."""
        sharers = []
        for other in self._played:
            if other is not self._own and other.exchange.sent < self._own.exchange.ended:
                prompt, call = self._call.prompt, other.exchange.call
                shared = common_length(prompt, call.prompt)
                if shared == len(call.prompt):
                    shared += self._shared_with_reply_of(other)
                sharers.append((other, shared))
        return sorted(sharers, key=lambda sharer: -sharer[1])

    def _shared_with_reply_of(self, other: Played) -> int:
        call, answer = other.exchange.call, other.exchange.answer
        rest = self._call.prompt[len(call.prompt) :]
        if answer.ending == "finished":
            return max((common_length(rest, reply) for reply in answer.replies), default=0)
        # The server may have generated more of that reply than its client has seen.
        return min(len(rest), call.max_tokens)

    def _finding(self, clause: str, what: str, details: dict[str, str]) -> Finding:
        name, answer = self._own.request.name, self._answer
        request = f"{name}{_scope_of(self._own)}, a prompt of {len(self._call.prompt)} tokens"
        if answer.cached_tokens is not None:
            request += f" with {answer.cached_tokens} cached"
        lines = {"request": request, **details, "shares": self._shown_sharers()}
        beside = [x.request.name for x in self._played if self._own.exchange.overlaps(x.exchange)]
        lines["beside"] = _listed(beside)
        who = "the request of full size" if name == FULL_SIZE else name
        return Finding(clause, f"{who} {what}", {k: v for k, v in lines.items() if v})

    def _shown_sharers(self) -> str:
        return _listed(
            [
                f"{shared} tokens with {other.request.name}{_scope_of(other)}"
                + (" (aborted)" if other.exchange.answer.ending == "aborted" else "")
                for other, shared in self._sharers()
                if shared > 1
            ]
        )


def _scope_of(played: Played) -> str:
    salt, adapter = played.scope
    return (f" with salt {salt}" if salt else "") + (f" on lora-{adapter}" if adapter else "")


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _shown(token: int) -> str:
    return (
        "text that is no token of the canary's" if token == vocabulary.UNKNOWN else f"token {token}"
    )


def _misread(wrong: WrongToken) -> str:
    if not wrong.suspects:
        return "several entries were wrong at once, so the checksum names none"
    places = [
        f"position {' or '.join(map(str, positions))} of a {kind} attention layer"
        for kind, positions in wrong.suspects.items()
    ]
    return f"if a single entry was wrong, it was at {', or '.join(places)}"
