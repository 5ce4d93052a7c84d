"""Names the clause that a wrong hit violates. Whether a hit is wrong is decided in `lookup`."""

from collections.abc import Sequence
from typing import NamedTuple

from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import Page, common_length
from kvconform.checks.model.query import Query
from kvconform.driver.state import Seq
from kvconform.protocol import Scope


class Cause(NamedTuple):
    """Why a hit is too long."""

    clause: str
    hit_on: str
    """Completes the message "the request has a hit on ..."."""
    details: tuple[tuple[str, str], ...] = ()
    """Further lines for the finding, each a label and a text."""


def clause_of_short_hit(model: CacheModel, query: Query, hit: int, required: int) -> str:
    """The most specific clause that requires a hit of `required` tokens."""
    ledger, block = model.ledger, model.settings.block
    # A manager that mishandles media may miss the whole prompt, wherever the media are.
    if any(item.start < required or hit == 0 for item in query.prompt.media):
        return "MEDIA-2"
    if query.prompt.scope != Scope():
        return "SCOPE-2"

    groups = range(len(model.rules))
    pages = [Page(last, group) for group in groups for last in query.last_blocks(required)]
    if not ledger.retained.isdisjoint(pages):
        return "CONV-2"
    clause = next((ledger.must_hit[page] for page in pages if page in ledger.must_hit), "REUSE-3")
    if not all(rule.keeps_all for rule in model.rules):
        return clause if clause in ("SNAP-2", "REUSE-6") else "HYB-2"

    is_by_policy = clause.startswith("POLICY")
    if is_by_policy and any(query.shares_prefix_with(seq, hit + 1) for seq in model.live):
        return clause
    if required % block and hit // block == required // block:
        return "PART-1" if model.settings.copies else "PART-3"
    return "REUSE-3" if is_by_policy else clause


def cause_of_long_hit(model: CacheModel, query: Query, hit: int, *, has_store: bool) -> Cause:
    """Narrows down the requests whose KV the hit could be. The first test that leaves none of them
    is the cause."""
    tokens, scope = query.prompt.tokens, query.prompt.scope
    alike = [seq for seq in model.state.admitted if common_length(seq.tokens, tokens) >= hit]

    granted = [seq for seq in alike if seq.most_granted >= hit]
    if not granted:
        sampled = [seq for seq in alike if seq.prompt_length < hit]
        if has_store:
            return Cause("KV-1", "tokens that no request of this model and scope has computed")
        if sampled:
            return Cause("REUSE-6", f"a token that {sampled[0]} sampled and never computed")
        return Cause("REUSE-1", "tokens that no request has computed")

    in_scope = [seq for seq in granted if seq.scope == scope]
    if not in_scope:
        owners = {seq.scope: f"{seq}, whose scope is {seq.scope}"[:300] for seq in granted}
        what = "the KV of " + ", or of ".join([*owners.values()][-4:])
        return Cause("SCOPE-1", what, details=(("its scope", str(scope)[:300]),))

    same = [seq for seq in in_scope if query.shares_prefix_with(seq, hit)]
    if not same:
        return Cause("MEDIA-1", f"the KV of {in_scope[0]}, which has other media")
    if all(seq.weights != model.state.weights_of(scope) for seq in same):
        return Cause("WEIGHT-1", f"the KV that {same[0]} computed with the old weights")
    if all(seq.prompt_length < hit for seq in same):
        return Cause("REUSE-6", f"tokens that {same[0]} generated, which are not reusable")
    if all(seq.position < hit for seq in same):
        return Cause("REUSE-1", f"tokens that {same[0]} has reserved and not yet computed")
    early = Cause("POLICY-2", f"tokens that {same[0]} has computed and must not commit yet")
    return _missing_window_or_state(model, query, hit, same) or early


def _missing_window_or_state(
    model: CacheModel, query: Query, hit: int, owners: Sequence[Seq]
) -> Cause | None:
    """The `owners` have computed the tokens, so only a window or a state can be missing."""
    rules, settings = model.rules, model.settings
    if all(rule.keeps_all for rule in rules):
        return None
    for group, rule in enumerate(rules):
        for index in rule.blocks_read(hit, settings.block) & set(range(len(query.parents))):
            blocks = query.last_blocks(min(hit, (index + 1) * settings.block))
            if any(Page(block, group) in model.ledger.freed for block in blocks):
                what = f"pages of group {group} that a released record should have freed"
                return Cause("CONV-3", what)
    if settings.snapshots is not None:
        return Cause("SNAP-2", f"a position, {hit}, at which no snapshot was to be taken")
    if any(rule.is_state for rule in rules):
        return Cause("HYB-1", f"a position, {hit}, at which no step ended, so no state exists")
    if settings.min_snapshot and any(seq.position >= seq.prompt_length for seq in owners):
        return Cause("SNAP-1", "window pages that a minimum snapshot does not keep")
    return None
