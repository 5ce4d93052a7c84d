"""Transfers are given up once their time is over, and not before."""

from collections import Counter

from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation

_STEPS_TO_NOTICE = 3


class DeadlineCheck:
    def __init__(self, model: CacheModel) -> None:
        self._connector = model.state.connector
        self._timeout = model.state.config.transfer_timeout or 0
        self._steps_overdue: Counter[str] = Counter()

    def observe(self, event: events.Cancelled | events.Stepped) -> None:
        match event:
            case events.Cancelled(request, age) if age < self._timeout:
                raise Violation(
                    "CLOCK-3",
                    f"the transfer of {request} is cancelled before its time is over",
                    request=request,
                    expected=f"no sooner than {self._timeout} seconds after it began",
                    found=f"after {age}",
                )
            case events.Stepped() if self._timeout:
                earlier = self._steps_overdue
                self._steps_overdue = Counter(
                    {n: earlier[n] + 1 for n in self._connector.overdue()}
                )
                for request, steps in self._steps_overdue.items():
                    if steps > _STEPS_TO_NOTICE:
                        message = f"the transfer of {request} is overdue, and is not cancelled"
                        raise Violation("CLOCK-1", message, request=request)
