"""A router's view: an index rebuilt from events alone, and held against the probe."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from kvconform.engine import fingerprint
from kvconform.engine.backend import Backend
from kvconform.engine.errors import Violation
from kvconform.engine.forms import is_list_of, require_form
from kvconform.engine.model.ledger import Block, Ledger, Page
from kvconform.engine.rules import Rule, blocks_for
from kvconform.engine.sequence import Prompt
from kvconform.protocol import Media, Removed, Scope, Stored


class Mirror:
    def __init__(self, backend: Backend, rules: Sequence[Rule]) -> None:
        self._backend, self._rules = backend, rules
        self._block = backend.layout.tokens_per_block
        self._ledger = Ledger(self._block, rules)
        self._chains: dict[Hashable, list[Block]] = {}
        """For each id, its block after all its ancestors."""

    def catch_up(self) -> int:
        """Apply the manager's new events, and say how many there were."""
        events = self._backend.call("take_events")
        sound = isinstance(events, Sequence) and all(
            _has_form(event) and event.group in range(len(self._rules)) for event in events
        )
        require_form(sound, "take_events", "a list of Stored and Removed events", events)
        for event in events:
            if isinstance(event, Stored):
                self._store(event)
            else:
                self._remove(event)
        return len(events)

    def check(self, prompt: Prompt, matched: int) -> None:
        """Events need not tell of partial blocks, so the two are compared on whole ones."""
        words = fingerprint.inputs(prompt.tokens, prompt.media)
        possible = self._ledger.reach(prompt.scope, words).possible
        longest = int(np.flatnonzero(possible[:: self._block])[-1]) * self._block
        offset = matched % self._block
        comparable = not offset or all(rule.keeps_all for rule in self._rules)
        if longest > matched or (comparable and longest != matched - offset):
            what = "a removal" if longest > matched else "a stored block"
            raise Violation(
                "EVENT-1",
                f"the events and the probe disagree, as if {what} had not been announced",
                request=f"a lookup of {len(words)} tokens in blocks of {self._block}",
                expected=f"{matched - offset} tokens in whole blocks, as the probe says",
                found=f"{longest} in the index that the events build",
            )

    def _store(self, event: Stored) -> None:
        count = blocks_for(len(event.tokens), self._block)
        has_page = [True] * count if event.has_page is None else event.has_page
        if not len(event.blocks) == len(has_page) == count:
            raise _malformed("does not give one id for each block of its tokens", event)
        before = [] if event.parent is None else self._chain(event.parent, event)
        start = len(before) * self._block
        media = [replace(m, start=m.start - start, stop=m.stop - start) for m in event.media]
        words = [0] * start + fingerprint.inputs(event.tokens, media)
        chain = self._ledger.chain(event.scope, words, before)
        for index, (name, kept) in enumerate(zip(event.blocks, has_page, strict=True), len(before)):
            if self._chains.setdefault(name, chain[: index + 1])[-1] is not chain[index]:
                raise _malformed(
                    f"uses the id {name!r}, which names another prefix or scope", event
                )
            if kept:
                self._ledger.allowed.add(Page(chain[index], event.group))

    def _remove(self, event: Removed) -> None:
        for name in event.blocks:
            self._ledger.allowed.discard(Page(self._chain(name, event)[-1], event.group))

    def _chain(self, name: Hashable, event: Stored | Removed) -> list[Block]:
        if name not in self._chains:
            raise _malformed(f"names the block {name!r}, which no event has stored", event)
        return self._chains[name]


def _has_form(event: object) -> bool:
    if not isinstance(event, Stored | Removed) or not is_list_of(event.blocks, Hashable):
        return False
    return isinstance(event, Removed) or (
        isinstance(event.scope, Scope)
        and is_list_of(event.tokens, Integral)
        and is_list_of(event.media, Media)
        and (event.has_page is None or isinstance(event.has_page, Sequence))
    )


def _malformed(problem: str, event: Stored | Removed) -> Violation:
    return Violation("EVENT-2", f"an event {problem}", found=repr(event)[:300])
