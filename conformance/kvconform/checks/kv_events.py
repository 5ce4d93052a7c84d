"""A router's view: an index rebuilt from KV events alone, and held against the probe."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import COMMITTED, Block, Ledger, Page
from kvconform.checks.model.traits import exceeds_token_limit, required_whole_blocks
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import token_keys
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Prompt
from kvconform.driver.validation import malformed
from kvconform.protocol import Removed, Stored


class KvEventCheck:
    def __init__(self, model: CacheModel) -> None:
        self._state, self._block = model.state, model.state.block
        self._allowances = model.allowances
        self._index = Ledger(self._block, model.state.rules)
        self._copies: Counter[Page] = Counter()
        """How many times each page has been announced as stored, and not as removed."""
        self._chains: dict[Hashable, list[Block]] = {}
        """For each block id, the blocks from the first of its prompt up to that one."""

    def observe(self, event: events.Announced | events.Probed) -> None:
        match event:
            case events.Announced(kv_events, after_probe):
                if kv_events and after_probe:
                    raise Violation("PROBE-2", "a probe caused an event")
                for kv_event in kv_events:
                    self._apply(kv_event)
            case events.Probed(prompt, matched) if self._state.config.has_events:
                self._compare(prompt, matched)

    def _compare(self, prompt: Prompt, matched: int) -> None:
        presence = self._index.presence(prompt.scope, token_keys(prompt.tokens, prompt.media))
        possible = self._index.resumable(presence)[COMMITTED]
        ends = (np.flatnonzero(possible[:: self._block]) * self._block).tolist()
        longest = ends[-1]
        least = required_whole_blocks(self._state.settings, prompt.media, ends)
        if exceeds_token_limit(self._state.settings, prompt.tokens):
            least = 0
        if least <= matched < longest:
            return  # The manager's traits allow a hit that is shorter than the cached prefix.
        whole = matched - matched % self._block
        if longest == whole:
            return
        # A hit that ends in a partial block may lack the window pages for the whole one before it.
        ends_in_a_window = whole < matched and not all(r.keeps_all for r in self._state.rules)
        may_be_untold = longest < whole and ends_in_a_window
        if may_be_untold and self._allowances.use(Allowance.PARTIAL_BLOCK_EVENTS):
            return
        what = "a removal" if longest > matched else "a stored block"
        raise Violation(
            "EVENT-1",
            f"the events and the probe disagree, as if {what} had not been announced",
            request=f"a lookup of {len(prompt.tokens)} tokens in blocks of {self._block}",
            expected=f"{whole} tokens in whole blocks, as the probe says",
            found=f"{longest} in the index that the events build",
        )

    def _apply(self, event: Stored | Removed) -> None:
        if event.group >= len(self._state.rules):
            raise malformed("take_events", "events about the layout's groups", event)
        if isinstance(event, Removed):
            gone = [Page(self._chain(name, event)[-1], event.group) for name in event.blocks]
            is_counted = self._state.settings.traits.announces_copies and not event.everything
            for page in self._copies if event.everything else gone:
                self._copies[page] = max(0, self._copies[page] - 1) if is_counted else 0
                if not self._copies[page]:
                    self._index.may_hit.discard(page)
            return
        count = blocks_for(len(event.tokens), self._block)
        has_page = [True] * count if event.has_page is None else event.has_page
        if not len(event.blocks) == len(has_page) == count:
            raise _wrong("does not give one id for each block of its tokens", event)
        before = [] if event.parent is None else self._chain(event.parent, event)
        start = len(before) * self._block
        media = [replace(m, start=m.start - start, stop=m.stop - start) for m in event.media]
        keys = [0] * start + token_keys(event.tokens, media)
        chain = self._index.chain(event.scope, keys, before)
        for index, (name, kept) in enumerate(zip(event.blocks, has_page, strict=True), len(before)):
            known = self._chains.setdefault(name, chain[: index + 1])
            if known[-1] is not chain[index]:
                raise _wrong(f"uses the id {name!r}, which names another prefix or scope", event)
            if kept:
                page = Page(chain[index], event.group)
                self._index.may_hit.add(page)
                self._copies[page] += 1

    def _chain(self, name: Hashable, event: Stored | Removed) -> list[Block]:
        if name not in self._chains:
            raise _wrong(f"names the block {name!r}, which no event has stored", event)
        return self._chains[name]


def _wrong(problem: str, event: Stored | Removed) -> Violation:
    return Violation("EVENT-2", f"an event {problem}", found=repr(event)[:300])
