"""The warnings about overlapping turns. What turns keep and free is judged by their hits."""

from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation


class OverlapCheck:
    def __init__(self, model: CacheModel) -> None:
        self._notices, self._overlaps = model.state.notices, model.overlaps

    def observe(self, event: events.Reserved) -> None:
        warnings = [notice.message for notice in self._notices if notice.topic == "overlap"]
        names = [str(seq.request.conversation) for seq in self._overlaps]
        if len(warnings) != len(names) or not all(map(str.__contains__, warnings, names)):
            expected = f"one that names the conversation for each of {self._overlaps}"
            message = "overlapping turns and warnings do not match"
            raise Violation("CONV-4", message, expected=expected, found=warnings)
