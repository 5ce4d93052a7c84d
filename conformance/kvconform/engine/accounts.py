"""Checks on the use of memory: the page counts, and whether a refusal is lawful."""

from collections.abc import Collection, Mapping, Sequence

from kvconform.engine.backend import Backend
from kvconform.engine.errors import Violation
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.sequence import Seq
from kvconform.protocol import Usage


def checked_usage(
    backend: Backend, model: CacheModel, live: Collection[Seq], least: Mapping[int, int]
) -> Sequence[Usage]:
    """`least` is how many pages of each pool the requests were seen to read."""
    usages, most, layout = backend.usage(), model.budget.most_in_use(live), backend.layout
    held = most.total()
    for index, pool in enumerate(layout.pools):
        if pool.tier != "device":
            most[index] = held
    for index, (pool, usage) in enumerate(zip(layout.pools, usages, strict=True)):
        counts = usage.in_use, usage.cached, usage.free
        if not held and (usage.in_use or sum(counts) < pool.pages):
            clause, expected = "PAGE-3", f"{pool.pages} pages, none in use: no request is live"
        elif sum(counts) != pool.pages or min(counts) < 0:
            clause, expected = "PAGE-4", f"counts that add up to {pool.pages} pages"
        elif not least.get(index, 0) <= usage.in_use <= most[index]:
            groups = zip(layout.groups, model.rules, strict=True)
            sheds = any(group.pool == index and not rule.keeps_all for group, rule in groups)
            clause = "HYB-3" if sheds and usage.in_use > most[index] else "PAGE-4"
            expected = f"from {least.get(index, 0)} to {most[index]} pages in use"
        else:
            continue
        message = f"the pages of pool {index} are not accounted for"
        raise Violation(clause, message, expected=expected, found=f"{usage}, {sum(counts)} in all")
    return usages


def judge_refusal(backend: Backend, model: CacheModel, live: Collection[Seq], what: str) -> None:
    """A refusal is lawful only if the requests may not fit. It may have evicted anything."""
    if model.budget.fits(live):
        needs = model.budget.most_in_use(live, once_granted=True)
        raise Violation(
            "PAGE-2",
            f"{what}, although every request fits",
            expected=f"room: the requests need at most {list(needs.values())} pages by pool",
            found=backend.usage(),
        )
    model.ran_short()
