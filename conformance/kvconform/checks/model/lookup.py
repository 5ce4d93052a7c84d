"""The shortest and the longest hit that a lookup may have."""

from functools import cached_property

import numpy as np

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import COMMITTED, REQUIRED, Mask, Page
from kvconform.checks.model.query import Query
from kvconform.checks.model.traits import exceeds_token_limit, required_whole_blocks, splits_media
from kvconform.checks.model.wrong_hits import cause_of_long_hit, clause_of_short_hit
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import digest, fingerprints
from kvconform.driver.state import Listed, Prompt

_CROWDED = 32
"""With this many sibling blocks, TensorRT-LLM seeks no partial match."""
PROBE = "a probe"


def _lengths(resumable: Mask) -> list[int]:
    """The lengths in the mask, longest first. The last is 0."""
    return list(np.flatnonzero(resumable)[::-1].tolist())


def _longest(resumable: Mask) -> int:
    return int(np.flatnonzero(resumable)[-1])


def _at_most(length: int) -> str:
    return f"a hit of {length} or fewer" if length else "no hit"


class Lookup:
    """The bounds on a hit for one prompt, as things stand now.

    It works out four sets of lengths, as masks. A hit of a length is

    - *committed* if all the pages that it needs have been committed at some time;
    - *possible* if they are also on the manager's list of cached pages, where there is one;
    - *expected* if the manager must have them, unless an allowance excuses it;
    - *required* if it must have them, and nothing excuses it.
    """

    def __init__(
        self,
        model: CacheModel,
        who: str,
        prompt: Prompt,
        *,
        has_store: bool = False,
        listed: Listed | None = None,
        in_flight: int | None = None,
    ) -> None:
        """With `has_store`, tokens in the backend's own store count towards the hit too.

        `listed` is the manager's latest list of cached pages. If the cache may have changed between
        that list and the lookup, `in_flight` is how many of these tokens may have entered it.
        """
        self._model = model
        self._settings = model.settings
        self._who = who
        self._prompt = prompt
        self._query = Query(model.ledger, prompt, model.settings.block)
        self._keys = self._query.keys
        self._weights = model.state.weights_of(prompt.scope)
        self._has_store = has_store
        self._has_list = listed is not None
        self._stored = 0
        """The hit that the store must give."""

        present = self._local_pages(listed, in_flight)
        if has_store:
            in_store = model.store.ledger.presence(prompt.scope, self._keys)
            present[:2] |= in_store[COMMITTED]  # What is committed there is also possible.
            self._stored = self._required_of_store(in_store)
        lengths = model.ledger.resumable(present)
        self._committed, self._possible, self._expected, self._required = lengths

    @property
    def matches_anything(self) -> bool:
        return bool(self._committed[1:].any())

    @cached_property
    def least(self) -> int:
        sought = filter(self._is_sought, _lengths(self._required))
        local = next(length for length in sought if not self._excuse_for_length(length))
        return max(local, self._stored)

    @property
    def most(self) -> int:
        return next(length for length in _lengths(self._possible) if self._may_end_at(length))

    def least_given(self, listed: Listed) -> int:
        """The hit of whole blocks that is required if these pages were there for the lookup."""
        present, _ = self._on_list(listed)
        present[:, self._end_of_required :] = False
        resumable = self._model.ledger.resumable(present[None])[0]
        return self._required_whole_blocks(resumable & self._committed)

    def check_may_hit(self, hit: int) -> None:
        """Raises if the hit covers tokens that are not committed, or ends where it must not."""
        model = self._model
        if not hit or (self._has_store and not model.store.knows_contents):
            return
        if not self._settings.reuse and not self._has_store:
            raise self._violation("REUSE-4", "has a hit although reuse is off", _at_most(0), hit)
        if hit > len(self._keys) or not self._committed[hit]:
            cause = cause_of_long_hit(model, self._query, hit, has_store=self._has_store)
            expected = _at_most(_longest(self._committed[:hit]))
            violation = self._violation(cause.clause, f"has a hit on {cause.hit_on}", expected, hit)
            violation.finding.details.update(cause.details)
            raise violation
        if self._has_store or self._may_end_at(hit):
            return
        if self._is_cut_back(hit) and model.allowances.use(Allowance.CUT_INSIDE_A_BLOCK):
            return
        message = "has a hit that ends inside a block, without partial reuse"
        raise self._violation("PART-2", message, _at_most(hit - hit % self._settings.block), hit)

    def unlisted(self, hit: int) -> Violation | None:
        """The violation if a hit on committed tokens needs a page that is not listed, or None."""
        if not self._has_list or self._possible[hit]:
            return None
        clause = "PROBE-1" if self._who == PROBE else "REUSE-7"
        message = "has a hit on pages that `cached_pages()` does not list with that KV"
        return self._violation(clause, message, _at_most(_longest(self._possible[:hit])), hit)

    def miss(self, hit: int, required: int) -> Violation:
        """The violation for a hit that is too short, with what is known of the missed pages."""
        model, ledger = self._model, self._model.ledger
        is_stored = hit < self._stored
        clause = "STORE-1" if is_stored else clause_of_short_hit(model, self._query, hit, required)
        message = "misses tokens that were committed and should still be cached"
        violation = self._violation(clause, message, f"a hit of at least {required}", hit)

        details, pages = violation.finding.details, self._pages_for(required)
        if pages:
            who, step = ledger.committed_by[pages[-1].block]
            details["committed"] = f"by {who}, after step {step}"
        lost = next((page for page in pages if page in ledger.lost), None)
        if lost:
            where = f"block {lost.block.index} of group {lost.group}"
            details["cached_pages"] = f"{where} {ledger.lost[lost]}"
        elif self._has_list:
            details["cached_pages"] = "lists the pages that are needed, but the lookup missed them"
        return violation

    def excuse_for(self, hit: int) -> tuple[Allowance, int] | None:
        """The allowance that explains why a longer hit was missed, and that longer length.

        The longest and the shortest missed length are both examined. A needless eviction is
        preferred, so that a valid loss of the prompt's end does not hide it.
        """
        longer = (length for length in _lengths(self._expected) if length > hit)
        missed = list(filter(self._is_sought, longer))
        excuses = []
        for length in missed[:1] + missed[-1:]:
            allowance = self._why_missed(hit, length)
            if allowance is Allowance.NEEDLESS_EVICTION:
                return allowance, length
            if allowance:
                excuses.append((allowance, length))
        return excuses[0] if excuses else None

    def _local_pages(self, listed: Listed | None, in_flight: int | None) -> Mask:
        """Whether a page has each position: by the four sets, then by group, then by position."""
        committed, expected, required = self._model.ledger.presence(self._prompt.scope, self._keys)
        possible = committed.copy()
        if listed is not None:
            surely, perhaps = self._on_list(listed)
            perhaps[:, : in_flight or 0] = True
            possible &= perhaps
            if in_flight is None:
                expected |= committed & surely
                required |= committed & surely
        expected[:, self._end_of_required :] = False
        required[:, self._end_of_required :] = False
        for group, rule in enumerate(self._model.state.rules):
            # A window of 1 needs no page to resume from.
            if not (rule.recent or rule.sinks) or not rule.is_cached:
                committed[group] = True
                possible[group] = True
            if not rule.is_cached:
                expected[group, : self._end_of_required] = True
                required[group, : self._end_of_required] = True
        return np.stack([committed, possible, expected, required])

    def _required_of_store(self, in_store: Mask) -> int:
        granularity = self._model.store.granularity
        in_store[REQUIRED, :, self._end_of_required :] = False
        resumable = self._model.ledger.resumable(in_store)[REQUIRED]
        longest = _longest(resumable[::granularity]) * granularity
        if not self._model.state.config.has_draft_model:
            return longest
        # A store knows a draft model's block only by the token after it.
        return _longest(resumable[: max(1, longest) : granularity]) * granularity

    def _on_list(self, listed: Listed) -> tuple[Mask, Mask]:
        """By group and position, whether a listed page surely has it, and whether one may.

        These differ only where a compressed layer has no entry for a position.
        """
        wanted = fingerprints(self._weights, self._prompt.scope, self._keys).tolist()
        surely = np.zeros((len(listed), len(wanted)), np.bool_)
        perhaps = np.ones_like(surely)
        for group, rule in enumerate(self._model.rules):
            entries = slice(rule.stride - 1, None, rule.stride)
            found = [fingerprint in listed[group] for fingerprint in wanted[entries]]
            surely[group, : len(found) * rule.stride] = np.repeat(found, rule.stride)
            perhaps[group, entries] = found
        return surely, perhaps

    @cached_property
    def _end_of_required(self) -> int:
        """No hit is required from this position on.

        That is 0 for a prompt with an id past the trait `token_limit`. It is the start of a media
        item if another request has had the same digest at the same start, with another length.
        """
        if exceeds_token_limit(self._settings, self._prompt.tokens):
            return 0
        starts = (
            item.start
            for item in self._prompt.media
            for seq in self._model.state.admitted
            for other in seq.media
            if (other.digest, other.start) == (item.digest, item.start) and other != item
        )
        return min(starts, default=len(self._keys))

    def _why_missed(self, hit: int, length: int) -> Allowance | None:
        """The allowance that explains why this length was missed, or None.

        Any other reason is preferred to a needless eviction. The length's own comes first, and then
        those of its pages, beginning with the first page after the hit.
        """
        first, pages = hit // self._settings.block, self._pages_for(length)
        pages.sort(key=lambda page: (page.block.index < first, page.block.index))
        reasons = [self._excuse_for_length(length), *map(self._model.ledger.excuse_of, pages)]
        found = [reason for reason in reasons if reason]
        valid = [reason for reason in found if reason is not Allowance.NEEDLESS_EVICTION]
        return next(iter(valid or found), None)

    def _pages_for(self, length: int) -> list[Page]:
        """The required pages from which a hit of this length could be served."""
        if length <= self._stored:
            return []
        size, pages = self._settings.block, []
        for group, rule in enumerate(self._model.rules):
            for index in sorted(rule.blocks_read(length, size)) if rule.is_cached else ():
                blocks = self._query.last_blocks(min(length, (index + 1) * size))
                pages += [Page(block, group) for block in blocks]
        return [page for page in pages if page in self._model.ledger.must_hit]

    def _violation(self, clause: str, message: str, expected: str, hit: int) -> Violation:
        name, scope = self._who, self._prompt.scope
        if name == PROBE:  # Probes have no ids, so a digest of what they ask stands in.
            name = f"probe {digest(scope.lora_id, scope.salt, self._keys) % 2**24:06x}"
        sought = f"its first {len(self._keys)} tokens in blocks of {self._settings.block}"
        return Violation(
            clause,
            f"{self._who} {message}",
            gist=f"{name}, hit {hit}",
            request=f"{self._who}, looking up {sought}",
            expected=expected,
            found=f"a hit of {hit}",
        )

    def _may_end_at(self, length: int) -> bool:
        """Without partial reuse, a hit may end inside a block only if it is the whole lookup."""
        size = self._settings.block
        offset = length % size
        if self._settings.partial or not offset:
            return True
        if length < len(self._keys) or not self._query.knows_parent_of(length):
            return False
        block_sizes = {len(block.keys) for block in self._query.last_blocks(length)}
        is_in_place = self._settings.traits.recomputes_in_place and offset == size - 1
        return offset in block_sizes or (is_in_place and size in block_sizes)

    def _is_cut_back(self, length: int) -> bool:
        """Whether a partial block ends at this length, within a block that matches to its end."""
        size = self._settings.block
        is_hybrid = not all(rule.keeps_all for rule in self._model.rules)
        if not (is_hybrid and self._query.knows_parent_of(length)):
            return False
        start = length - length % size
        whole, partial = self._keys[start : start + size], self._keys[start:length]
        known = {block.keys for block in self._query.last_blocks(length)}
        return tuple(whole) in known and tuple(partial) in known

    def _is_sought(self, length: int) -> bool:
        """Whether the settings have a manager look for a hit of this length."""
        if length % self._settings.block == 0:
            return True
        if not self._settings.partial:
            return False
        if self._settings.copies:
            return True
        # Without copies the block is taken over, which only an idle leaf of the tree allows.
        is_leaf = not any(block.children for block in self._query.last_blocks(length))
        return is_leaf and not self._may_be_held(length)

    def _may_be_held(self, length: int) -> bool:
        """Whether a request may hold the block in which a hit of this length would end."""
        into_block = length - length % self._settings.block + 1
        return any(
            seq.scope == self._prompt.scope and self._query.shares_prefix_with(seq, into_block)
            for seq in (*self._model.live, *self._model.state.leaving.values())
        )

    def _excuse_for_length(self, length: int) -> Allowance | None:
        """Why a manager that has the pages for this length need not find it."""
        settings = self._settings
        if splits_media(settings, self._prompt.media, length):
            return Allowance.WHOLE_MEDIA
        is_recomputing = length and settings.traits.recomputed_blocks
        if is_recomputing and length > self._required_whole_blocks(self._required):
            return Allowance.RECOMPUTED_BLOCKS
        if length and settings.lookahead and self._was_kept_for_another_token(length):
            return Allowance.RECOMPUTED_BLOCKS
        if length % settings.block == 0:
            return None

        if length % settings.traits.hit_granularity:
            return Allowance.HIT_GRANULARITY
        parent = self._query.parents[length // settings.block]
        is_crowded = sum(map(len, parent.children.values())) >= _CROWDED
        if is_crowded and self._model.allowances.has(Allowance.CROWDED_BLOCK):
            return Allowance.CROWDED_BLOCK
        if settings.copies and all(rule.keeps_all for rule in self._model.rules):
            return None  # Whichever sibling the manager tries serves the hit.
        siblings = [block.keys for block in self._query.last_blocks(length)]
        longest = max(siblings, key=len)
        do_diverge = any(longest[: len(keys)] != keys for keys in siblings)
        return Allowance.FORKED_BLOCK if do_diverge else None

    def _was_kept_for_another_token(self, length: int) -> bool:
        """Whether the window or state at this length comes only from requests that went on with
        other tokens. Beside a draft model, a manager may key those pages by the next token too."""
        ledger, following = self._model.ledger, self._keys[length : length + 1]
        pages = ledger.pages(self._query.last_blocks(length))
        return any(
            all(
                ledger.next_keys[page].isdisjoint(following)
                for page in pages
                if page.group == group
            )
            for group, rule in enumerate(ledger.rules)
            if not rule.keeps_all
        )

    def _required_whole_blocks(self, resumable: Mask) -> int:
        return required_whole_blocks(self._settings, self._prompt.media, _lengths(resumable))
