"""Judges the length of a hit, and names the clause that a wrong one breaks."""

from collections.abc import Sequence

import numpy as np

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import Block, Page, Reach, common_length
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import token_keys
from kvconform.driver.state import Prompt, Seq
from kvconform.protocol import Scope

_CROWDED = 32


class Lookup:
    """The bounds on a hit for these tokens, as things stand now."""

    def __init__(self, model: CacheModel, who: str, prompt: Prompt) -> None:
        self._model, self._settings = model, model.settings
        self._who, self._prompt = who, prompt
        self._keys = token_keys(prompt.tokens, prompt.media)
        self._reach: Reach = model.ledger.reach(prompt.scope, self._keys)

    def check_may_hit(self, hit: int) -> None:
        if not hit:
            return
        if not self._settings.reuse:
            raise self._violation("REUSE-4", "has a hit although reuse is off", 0, hit)
        if hit > len(self._keys) or not self._reach.possible[hit]:
            clause, why = self._why_impossible(hit, self._model.state.admitted)
            valid = int(np.flatnonzero(self._reach.possible[:hit])[-1])
            raise self._violation(clause, f"has a hit on {why}", f"{valid} or fewer", hit)
        offset = hit % self._settings.block
        if offset and not (self._settings.partial or self._ends_a_tail(hit)):
            message = "has a hit that ends inside a block, without partial reuse"
            raise self._violation("PART-2", message, hit - offset, hit)

    def check_must_hit(self, hit: int) -> None:
        certain = np.flatnonzero(self._reach.certain)[::-1].tolist()
        required = next(length for length in certain if length <= hit or self._may_end_at(length))
        if hit < required:
            message = "misses tokens that are committed and need not have been evicted"
            raise self._violation(
                self._why_required(hit, required), message, f"at least {required}", hit
            )

    def _violation(self, clause: str, message: str, expected: object, hit: int) -> Violation:
        block = self._settings.block
        return Violation(
            clause,
            f"{self._who} {message}",
            request=f"{self._who}, looking up {len(self._keys)} tokens in blocks of {block}",
            expected=f"a hit of {expected}",
            found=f"a hit of {hit}",
        )

    def _ending_blocks(self, length: int) -> tuple[Block, list[Block]]:
        """The committed blocks in which a hit of this length could end, after their parent."""
        index = (length - 1) // self._settings.block
        parent = self._reach.parents[index]
        return parent, parent.relatives(self._keys[index * self._settings.block : length])

    def _ends_a_tail(self, hit: int) -> bool:
        _, blocks = self._ending_blocks(hit)
        offset = hit % self._settings.block
        return hit == len(self._keys) and any(len(block.keys) == offset for block in blocks)

    def _may_end_at(self, length: int) -> bool:
        """Whether a manager that has the pages for this length is bound to find it."""
        settings, excuse = self._settings, self._model.allowances.grant
        if length % settings.block == 0:
            return True
        parent, blocks = self._ending_blocks(length)
        if (
            not settings.partial
            or excuse(Allowance.HIT_GRANULARITY, length % settings.traits.hit_granularity)
            or excuse(Allowance.SHORTAGE, self._model.budget.has_been_short)
            or excuse(Allowance.CROWDED_BLOCK, len(parent.children) >= _CROWDED)
        ):
            return False
        if settings.copies and all(rule.keeps_all for rule in self._model.rules):
            return True
        longest = max((block.keys for block in blocks), key=len)
        if excuse(Allowance.FORKED_BLOCK, any(longest[: len(b.keys)] != b.keys for b in blocks)):
            return False
        return settings.copies or not (any(b.children for b in blocks) or self._is_busy(length))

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
        why = next(ledger.must_hit[page] for page in pages if page in ledger.must_hit)
        if ledger.listed.intersection(pages):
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

    def _why_impossible(self, hit: int, earlier: Sequence[Seq]) -> tuple[str, str]:
        tokens, scope = self._prompt.tokens, self._prompt.scope
        alike = [seq for seq in earlier if common_length(seq.tokens, tokens) >= hit]
        computed = [seq for seq in alike if seq.most_granted >= hit]
        same_scope = [seq for seq in computed if seq.scope == scope]
        same = [seq for seq in same_scope if self._shares(seq, hit)]
        if not computed:
            if sampled := [seq for seq in alike if seq.prompt_length < hit]:
                return "REUSE-6", f"a token that {sampled[0]} sampled and never computed"
            return "REUSE-1", "tokens that no request has computed"
        if not same_scope:
            return "SCOPE-1", f"the KV of {computed[0]}, whose scope is {computed[0].scope}"[:300]
        if not same:
            return "MEDIA-1", f"the KV of {same_scope[0]}, which has other media"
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
            for index in rule.blocks_read(hit, size) & set(range(len(self._reach.parents))):
                _, blocks = self._ending_blocks(min(hit, (index + 1) * size))
                if any(Page(block, group) in freed for block in blocks):
                    return (
                        "CONV-3",
                        f"pages of group {group} that a released record should have freed",
                    )
        if self._settings.snapshots is not None:
            return "SNAP-2", f"a position, {hit}, at which no snapshot was to be taken"
        if any(rule.is_state for rule in rules):
            return "HYB-1", f"a position, {hit}, at which no step ended, so no state exists"
        if self._settings.min_snapshot and any(seq.position >= seq.prompt_length for seq in same):
            return "SNAP-1", "window pages that a minimum snapshot does not keep"
        return None
