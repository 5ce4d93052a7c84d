"""Once a case has found that pages are lost, finds which: those that no new request can have."""

from contextlib import suppress
from dataclasses import astuple, replace

from kvconform.checks.contents import ContentCheck
from kvconform.driver.driver import Driver
from kvconform.driver.errors import Violation
from kvconform.protocol import Admission, Request

_MOST_PAGES = 1024
_FIRST_TOKEN = 2**30


def name_lost_pages(violation: Violation, driver: Driver, contents: ContentCheck) -> None:
    """Add the lost pages, each with its last holder, to the finding of a leak.

    The manager is called directly, as the checks would only report the same leak again.
    """
    is_leak = violation.finding.clause in ("PAGE-3", "PAGE-4")
    if not is_leak or driver.pending or driver.leaving or driver.room > _MOST_PAGES:
        return
    with suppress(Violation):
        for name in driver.live:
            driver.backend.call("release", name, "aborted")
        usages = driver.backend.usage()
        lost = [usage.in_use for usage in usages]
        # Counts that are wrong in other ways show damage on which more calls might hang.
        counts = zip(driver.layout.pools, (astuple(usage) for usage in usages), strict=True)
        if not any(lost) or any(min(n) < 0 or sum(n) != pool.pages for pool, n in counts):
            return
        holders, available = contents.last_holders(), _fill(driver)
        places = sorted(holders.keys() - available)
        # Where fillers leave pages over, it is not known which of the rest are lost.
        lines = [
            f"page {page} of pool {pool}, last held by {holders[pool, page]}"
            for pool, page in places
            if sum(other == pool for other, _ in places) <= lost[pool]
        ]
        if lines:
            details = violation.finding.details | {"lost": "; ".join(lines[:8])}
            violation.finding = replace(violation.finding, details=details)


def _fill(driver: Driver) -> set[tuple[int, int]]:
    """The pools and pages that requests of one token get, until there is no room."""
    backend, places = driver.backend, set()
    for number in range(sum(pool.pages for pool in driver.layout.pools)):
        name = f"leak-probe-{number}"
        if backend.call("admit", Request(name, [_FIRST_TOKEN + number])) is Admission.REFUSED:
            break
        granted = backend.reserve({name: 1}).granted
        if name not in granted:
            break
        for index, group in enumerate(driver.layout.groups):
            slot = int(backend.slots(name, index, range(1))[0])
            places.add((group.pool, slot // driver.page_widths[index]))
        backend.call("computed", granted)
    return places
