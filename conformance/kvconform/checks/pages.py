"""The use of memory: the page counts, and whether requests that get no room could have had it."""

from collections.abc import Collection, Mapping, Sequence

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.state import Seq
from kvconform.protocol import Usage


class PageCheck:
    def __init__(self, model: CacheModel) -> None:
        self._state, self._budget = model.state, model.budget
        self._allowances = model.allowances

    def observe(self, event: events.Measured | events.Denied | events.Displacing) -> None:
        match event:
            case _ if self._state.is_transferring:
                pass
            case events.Measured(usages, _, pages_read):
                self._check_counts(usages, pages_read)
            case events.Denied(what, usages, newcomer) if self._budget.fits(newcomer):
                needs = list(self._budget.most_needed(newcomer).values())
                expected = f"room: the requests need at most {needs} pages by pool"
                message = f"{what}, although every request fits"
                raise Violation("PAGE-2", message, expected=expected, found=usages)
            case events.Displacing(victims) if len(victims) > 1:
                self._check_victims(victims)

    def _check_victims(self, victims: Sequence[Seq]) -> None:
        """Fail if every victim, taken alone, would fit beside the requests that go on.

        The suite does not know which was chosen last, and that one at least must not fit.
        """
        budget = self._budget
        if budget.fits():
            return  # No victim was needed at all, which is reported as PAGE-2.
        if all(budget.fits(without=set(victims) - {last}) for last in victims):
            raise Violation(
                "PAGE-6",
                f"one step takes the pages of {len(victims)} requests, which is more than it needs",
                expected=f"at most {len(victims) - 1} victims, as one of these could have gone on",
                found=", ".join(map(str, victims))[:200],
            )

    def _check_counts(self, usages: Sequence[Usage], pages_read: Mapping[int, int]) -> None:
        if not self._violation(usages, pages_read, ()):
            return
        allowed = self._budget.allowed
        if violation := self._violation(usages, pages_read, allowed):
            raise violation
        # The report counts one allowance if one is enough by itself, and otherwise all.
        sufficient = [one for one in allowed if not self._violation(usages, pages_read, [one])]
        for allowance in sufficient[:1] or allowed:
            self._allowances.use(allowance)

    def _violation(
        self, usages: Sequence[Usage], pages_read: Mapping[int, int], allowed: Collection[Allowance]
    ) -> Violation | None:
        held, layout = self._budget.most_in_use(allowed), self._state.layout
        for index, (pool, usage) in enumerate(zip(layout.pools, usages, strict=True)):
            counts, least = (usage.in_use, usage.cached, usage.free), pages_read.get(index, 0)
            most = held[index] if pool.tier == "device" else held.total()
            if not held.total() and (usage.in_use or sum(counts) < pool.pages):
                clause, expected = "PAGE-3", f"{pool.pages} pages, none in use: no request is live"
            elif sum(counts) != pool.pages or min(counts) < 0:
                clause, expected = "PAGE-4", f"counts that add up to {pool.pages} pages"
            elif layout.traits.has_pages and not least <= usage.in_use <= most:
                groups = zip(layout.groups, self._state.rules, strict=True)
                slides = any(group.pool == index and not rule.keeps_all for group, rule in groups)
                clause = "HYB-3" if slides and usage.in_use > most else "PAGE-4"
                bounds = f"exactly {least}" if least == most else f"from {least} to {most}"
                expected = f"{bounds} pages in use"
            else:
                continue
            message = f"`usage()` has the wrong page counts for pool {index}"
            found = f"{usage}, {sum(counts)} in all"
            return Violation(clause, message, expected=expected, found=found)
        return None
