"""Judges the length of a hit, and names the clause that a wrong one breaks."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import COMMITTED, REQUIRED, Block, Mask, Page, common_length
from kvconform.checks.model.traits import passes_token_limit, required_whole_blocks, splits_media
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import digest, fingerprints, token_keys
from kvconform.driver.state import Listed, Prompt, Seq
from kvconform.protocol import Scope

_CROWDED = 32
PROBE = "a probe"


def _lengths(resumable: Mask) -> list[int]:
    """Longest first. The last is 0."""
    return list(np.flatnonzero(resumable)[::-1].tolist())


def _longest(resumable: Mask) -> int:
    return int(np.flatnonzero(resumable)[-1])


def _is_blamed(allowance: Allowance) -> bool:
    return allowance is Allowance.NEEDLESS_EVICTION


class Lookup:
    """The bounds on a hit for these tokens, as things stand now."""

    def __init__(
        self,
        model: CacheModel,
        who: str,
        prompt: Prompt,
        *,
        loads: bool = False,
        listed: Listed | None = None,
        in_flight: int | None = None,
    ) -> None:
        """With `loads`, the backend's own store serves it too.

        `listed` is the manager's latest list of cached pages. If the cache may have changed between
        that list and the lookup, `in_flight` is how many of these tokens may have entered it.
        """
        self._model, self._settings, ledger = model, model.settings, model.ledger
        self._who, self._prompt, self._loads = who, prompt, loads
        self._keys = keys = token_keys(prompt.tokens, prompt.media)
        self._parents = list(ledger.parents(prompt.scope, keys))
        self._weights = model.state.weights_of(prompt.scope)
        self._has_list = listed is not None

        committed, expected, required = ledger.presence(prompt.scope, keys)
        possible = committed.copy()
        if listed is not None:
            surely, perhaps = self._on_list(listed)
            perhaps[:, : in_flight or 0] = True
            possible &= perhaps
            if in_flight is None:
                expected |= committed & surely
                required |= committed & surely
        expected[:, self._end_of_required :] = required[:, self._end_of_required :] = False
        for group, rule in enumerate(model.state.rules):
            if not (rule.recent or rule.sinks):  # A window of 1 needs no page to resume from.
                committed[group] = possible[group] = True

        self._stored = 0
        if loads:
            in_store = model.store.ledger.presence(prompt.scope, keys)
            in_store[REQUIRED, :, self._end_of_required :] = False
            committed |= in_store[COMMITTED]
            possible |= in_store[COMMITTED]
            whole = ledger.resumable(in_store)[REQUIRED, :: model.store.granularity]
            self._stored = _longest(whole) * model.store.granularity
        bounds = ledger.resumable(np.stack([committed, possible, expected, required]))
        self._committed, self._possible, self._expected, self._required = bounds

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

        That is the start of a media item whose digest has come with another length too, or 0 for a
        prompt with an id past the trait `token_limit`.
        """
        if passes_token_limit(self._settings, self._prompt.tokens):
            return 0
        starts = (
            item.start
            for item in self._prompt.media
            for seq in self._model.state.admitted
            for other in seq.media
            if (other.digest, other.start) == (item.digest, item.start) and other != item
        )
        return min(starts, default=len(self._keys))

    @property
    def matches_anything(self) -> bool:
        return bool(self._committed[1:].any())

    @cached_property
    def least(self) -> int:
        ends = (n for n in _lengths(self._required) if self._is_sought(n) and not self._excuse(n))
        return max(next(ends), self._stored)

    @property
    def most(self) -> int:
        return next(length for length in _lengths(self._possible) if self._may_end_at(length))

    def least_given(self, listed: Listed) -> int:
        """The hit of whole blocks that is required if these pages were there for the lookup."""
        present, _ = self._on_list(listed)
        present[:, self._end_of_required :] = False
        resumable = self._model.ledger.resumable(present[None])[0] & self._committed
        return self._required_whole_blocks(resumable)

    def check_may_hit(self, hit: int) -> None:
        if not hit or (self._loads and not self._model.store.knows_contents):
            return
        if not self._settings.reuse and not self._loads:
            raise self._violation("REUSE-4", "has a hit although reuse is off", 0, hit)
        if hit > len(self._keys) or not self._committed[hit]:
            clause, why = self._why_impossible(hit)
            valid = _longest(self._committed[:hit])
            raise self._violation(clause, f"has a hit on {why}", f"{valid} or fewer", hit)
        if not (self._loads or self._may_end_at(hit)):
            message = "has a hit that ends inside a block, without partial reuse"
            violation = self._violation("PART-2", message, hit - hit % self._settings.block, hit)
            allowances, quirk = self._model.allowances, Allowance.CUT_INSIDE_A_BLOCK
            if not (self._is_cut_back(hit) and allowances.use(quirk)):
                raise violation

    def unlisted(self, hit: int) -> Violation | None:
        """The violation, if a hit on committed tokens needs a page that is not listed."""
        if not self._has_list or self._possible[hit]:
            return None
        clause = "PROBE-1" if self._who == PROBE else "REUSE-7"
        message = "has a hit on pages that `cached_pages()` does not list with that KV"
        return self._violation(clause, message, f"{_longest(self._possible[:hit])} or fewer", hit)

    def miss(self, hit: int, required: int) -> Violation:
        clause = "STORE-1" if hit < self._stored else self._why_required(hit, required)
        message = "misses tokens that are committed and need not have been evicted"
        violation = self._violation(clause, message, f"at least {required}", hit)
        ledger, pages = self._model.ledger, self._pages_for(required)
        if pages:
            who, step = ledger.committed_by[pages[-1].block]
            violation.finding.details["committed"] = f"by {who}, after step {step}"
        lost = next((page for page in pages if page in ledger.lost), None)
        if lost:
            cause = f"block {lost.block.index} of group {lost.group} {ledger.lost[lost]}"
            violation.finding.details["cached_pages"] = cause
        elif self._has_list:
            violation.finding.details["cached_pages"] = "lists these pages, and the lookup fails"
        return violation

    def excuse_for(self, hit: int) -> tuple[Allowance, int] | None:
        """The allowance that this hit needs, if any, and the length that it misses for that.

        A lawful loss of the end does not hide a needless one of what follows the hit.
        """
        missed = takewhile(lambda length: length > hit, _lengths(self._expected))
        lengths = list(filter(self._is_sought, missed))
        excuses = [
            (why, n) for n in lengths[:1] + lengths[-1:] if (why := self._why_missed(hit, n))
        ]
        return max(excuses, key=lambda excuse: _is_blamed(excuse[0]), default=None)

    def _why_missed(self, hit: int, length: int) -> Allowance | None:
        """Any one reason is enough. Among equals, that of the first page after the hit counts."""
        first, pages = hit // self._settings.block, self._pages_for(length)
        pages.sort(key=lambda page: (page.block.index < first, page.block.index))
        reasons = filter(None, [self._excuse(length), *map(self._model.ledger.excuse_of, pages)])
        return min(reasons, key=_is_blamed, default=None)

    def _pages_for(self, length: int) -> list[Page]:
        """The committed pages from which a hit of this length could be served."""
        size, pages = self._settings.block, []
        for group, rule in enumerate(self._model.rules if length > self._stored else ()):
            for index in sorted(rule.blocks_read(length, size)):
                _, blocks = self._ending_blocks(min(length, (index + 1) * size))
                pages += [Page(block, group) for block in blocks]
        return [page for page in pages if page in self._model.ledger.must_hit]

    @property
    def _name_of_lookup(self) -> str:
        """Probes have no ids, so a digest of what they ask stands in."""
        if self._who != PROBE:
            return self._who
        scope = self._prompt.scope
        return f"probe {digest(scope.lora_id, scope.salt, self._keys) % 2**24:06x}"

    def _violation(self, clause: str, message: str, expected: object, hit: int) -> Violation:
        block = self._settings.block
        return Violation(
            clause,
            f"{self._who} {message}",
            gist=f"{self._name_of_lookup}, hit {hit}",
            request=f"{self._who}, looking up {len(self._keys)} tokens in blocks of {block}",
            expected=f"a hit of {expected}",
            found=f"a hit of {hit}",
        )

    def _ending_blocks(self, length: int) -> tuple[Block, list[Block]]:
        """The committed blocks in which a hit of this length could end, after their parent."""
        index = (length - 1) // self._settings.block
        parent = self._parents[index]
        return parent, parent.relatives(self._keys[index * self._settings.block : length])

    def _may_end_at(self, length: int) -> bool:
        size = self._settings.block
        if self._settings.partial or not (offset := length % size):
            return True
        if length < len(self._keys) or length // size >= len(self._parents):
            return False
        in_place = self._settings.traits.recomputes_in_place and offset == size - 1
        sizes = {len(block.keys) for block in self._ending_blocks(length)[1]}
        return offset in sizes or (in_place and size in sizes)

    def _is_cut_back(self, length: int) -> bool:
        """Whether a partial block ends there, inside a block that the lookup matches to its end."""
        index, offset = divmod(length, size := self._settings.block)
        if all(rule.keeps_all for rule in self._model.rules) or index >= len(self._parents):
            return False
        known = {block.keys for block in self._ending_blocks(length)[1]}
        piece = tuple(self._keys[index * size : (index + 1) * size])
        return {piece, piece[:offset]} <= known

    def _is_sought(self, length: int) -> bool:
        """Whether the settings have a manager look for a hit of this length."""
        if length % self._settings.block == 0:
            return True
        if self._settings.copies or not self._settings.partial:
            return self._settings.partial
        _, blocks = self._ending_blocks(length)
        return not (any(block.children for block in blocks) or self._is_busy(length))

    def _excuse(self, length: int) -> Allowance | None:
        """Why a manager that has the pages for this length need not find it."""
        settings, allowances = self._settings, self._model.allowances
        if splits_media(settings, self._prompt.media, length):
            return Allowance.WHOLE_MEDIA
        is_recomputing = length and settings.traits.recomputed_blocks
        if is_recomputing and length > self._required_whole_blocks(self._required):
            return Allowance.RECOMPUTED_BLOCKS
        if length % settings.block == 0:
            return None
        parent, blocks = self._ending_blocks(length)
        if length % settings.traits.hit_granularity:
            return Allowance.HIT_GRANULARITY
        is_crowded = sum(map(len, parent.children.values())) >= _CROWDED
        if is_crowded and allowances.has(Allowance.CROWDED_BLOCK):
            return Allowance.CROWDED_BLOCK
        if settings.copies and all(rule.keeps_all for rule in self._model.rules):
            return None
        longest = max((block.keys for block in blocks), key=len)
        is_forked = any(longest[: len(block.keys)] != block.keys for block in blocks)
        return Allowance.FORKED_BLOCK if is_forked else None

    def _required_whole_blocks(self, resumable: Mask) -> int:
        return required_whole_blocks(self._settings, self._prompt.media, _lengths(resumable))

    def _is_busy(self, length: int) -> bool:
        into_block = self._keys[: length - length % self._settings.block + 1]
        return any(
            seq.keys[: len(into_block)] == into_block
            for seq in (*self._model.live, *self._model.state.leaving.values())
        )

    def _why_required(self, hit: int, required: int) -> str:
        block, ledger = self._settings.block, self._model.ledger
        if any(item.start < required or hit == 0 for item in self._prompt.media):
            return "MEDIA-2"
        if self._prompt.scope != Scope():
            return "SCOPE-2"
        _, blocks = self._ending_blocks(required)
        pages = [Page(b, g) for g in range(len(self._model.rules)) for b in blocks]
        why = next((ledger.must_hit[page] for page in pages if page in ledger.must_hit), "REUSE-3")
        if ledger.recorded.intersection(pages):
            return "CONV-2"
        if not all(rule.keeps_all for rule in self._model.rules):
            return why if why in ("SNAP-2", "REUSE-6") else "HYB-2"
        by_policy = why.startswith("POLICY")
        if by_policy and any(self._shares(seq, hit + 1) for seq in self._model.live):
            return why
        if required % block and hit // block == required // block:
            return "PART-1" if self._settings.copies else "PART-3"
        return "REUSE-3" if by_policy else why

    def _shares(self, seq: Seq, length: int) -> bool:
        return seq.keys[:length] == self._keys[:length]

    def _why_impossible(self, hit: int) -> tuple[str, str]:
        tokens, scope, earlier = self._prompt.tokens, self._prompt.scope, self._model.state.admitted
        alike = [seq for seq in earlier if common_length(seq.tokens, tokens) >= hit]
        computed = [seq for seq in alike if seq.most_granted >= hit]
        same_scope = [seq for seq in computed if seq.scope == scope]
        same = [seq for seq in same_scope if self._shares(seq, hit)]
        if self._loads and not computed:
            return "KV-1", "tokens whose KV no request of this model and scope has left"
        if not computed:
            if sampled := [seq for seq in alike if seq.prompt_length < hit]:
                return "REUSE-6", f"a token that {sampled[0]} sampled and never computed"
            return "REUSE-1", "tokens that no request has computed"
        if not same_scope:
            owners = {seq.scope: f"{seq}, whose scope is {seq.scope}"[:300] for seq in computed}
            return "SCOPE-1", "the KV of " + ", or of ".join([*owners.values()][-4:])
        if not same:
            return "MEDIA-1", f"the KV of {same_scope[0]}, which has other media"
        if all(seq.weights != self._model.state.weights_of(scope) for seq in same):
            return "WEIGHT-1", f"the KV that {same[0]} computed with the old weights"
        if all(seq.prompt_length < hit for seq in same):
            return "REUSE-6", f"tokens that {same[0]} generated, without `reuses_generated`"
        if all(seq.position < hit for seq in same):
            return "REUSE-1", f"tokens that {same[0]} has reserved and not yet computed"
        if verdict := self._why_not_resumable(hit, same):
            return verdict
        return "POLICY-2", f"tokens that {same[0]} has computed and may not have committed"

    def _why_not_resumable(self, hit: int, same: Sequence[Seq]) -> tuple[str, str] | None:
        """The tokens are computed, and a window or a state lacks a page for them."""
        rules, size = self._model.rules, self._settings.block
        if all(rule.keeps_all for rule in rules):
            return None
        freed = self._model.ledger.freed
        for group, rule in enumerate(rules):
            for index in rule.blocks_read(hit, size) & set(range(len(self._parents))):
                _, blocks = self._ending_blocks(min(hit, (index + 1) * size))
                if any(Page(block, group) in freed for block in blocks):
                    what = f"pages of group {group} that a released record should have freed"
                    return "CONV-3", what
        if self._settings.snapshots is not None:
            return "SNAP-2", f"a position, {hit}, at which no snapshot was to be taken"
        if any(rule.is_state for rule in rules):
            return "HYB-1", f"a position, {hit}, at which no step ended, so no state exists"
        if self._settings.min_snapshot and any(seq.position >= seq.prompt_length for seq in same):
            return "SNAP-1", "window pages that a minimum snapshot does not keep"
        return None
