"""Checks the warnings about overlapping turns. `hits` checks which pages the turns keep."""

from collections import Counter

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation


class OverlapCheck:
    def __init__(self, model: CacheModel) -> None:
        self._notices, self._turns = model.state.notices, model.turns
        self._allowances = model.allowances

    def observe(self, event: events.Reserved) -> None:
        turns = self._turns
        warnings = [notice.message for notice in self._notices if notice.topic == "overlap"]
        if not (warnings or turns.overlaps):
            return
        owed = Counter(str(seq.request.conversation) for seq in turns.overlaps)
        given = {name: sum(name in text for text in warnings) for name in owed}
        is_silent = any(given[name] < owed[name] for name in owed)
        surplus = len(warnings) - owed.total() - turns.optional_warnings
        if is_silent or surplus > turns.warnings_by_quirk:
            expected = f"a warning that names the conversation, for each of {turns.overlaps}"
            message = "overlapping turns and warnings do not match"
            raise Violation("CONV-4", message, expected=expected, found=warnings)
        if surplus > 0:
            self._allowances.use(Allowance.TURN_AT_EACH_ATTEMPT)
