"""Managers that wait for a transfer for ever, or give it up in the wrong way."""

from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.part_hooks import Timing
from kvconform.faults.registry import fault
from kvref.request import Request


@fault("load-has-no-deadline", "CLOCK-1", "load_never_ends[then=runs]", "vllm#49829")
class LoadHasNoDeadline(Timing):
    """A request waits for a stalled load for ever."""

    def can_be_overdue(self, request: Request) -> bool:
        return super().can_be_overdue(request) and not self.is_loading(request.id)


@fault("aborted-load-has-no-deadline", "CLOCK-1", "load_never_ends[then=aborted]")
class AbortedLoadHasNoDeadline(Timing):
    """Only live requests are looked at, so the load of an aborted one keeps its pages for ever."""

    def can_be_overdue(self, request: Request) -> bool:
        is_orphan = self.is_loading(request.id) and request.id not in self.live
        return super().can_be_overdue(request) and not is_orphan


@fault("save-has-no-deadline", "CLOCK-1", "save_never_ends[reason=finished]", "Mooncake#850")
class SaveHasNoDeadline(Timing):
    """A write to the store that never ends keeps its memory for ever."""

    def can_be_overdue(self, request: Request) -> bool:
        return super().can_be_overdue(request) and not self.is_saving(request.id)


@fault(
    "offer-is-kept-past-its-lease", "CLOCK-2", "offer_waits_for_room[load=synchronous,is_late=on]"
)
class OfferIsKeptPastItsLease(Timing):
    """A request that has waited for room loads what the store has evicted in the background."""

    def can_be_overdue(self, request: Request) -> bool:
        return self.is_loading(request.id) or self.is_saving(request.id)


@fault("overdue-load-is-not-cancelled", "CLOCK-2", "overdue_load_writes_unless_it_is_cancelled")
class OverdueLoadIsNotCancelled(Relaying):
    """The pages of an overdue transfer are freed, and the connector is not told."""

    class relay(Relay):
        def cancel(self, request: str) -> None:
            pass


@fault("deadline-counts-from-the-offer", "CLOCK-3", "slow_transfers_end_in_time")
class DeadlineCountsFromTheOffer(Timing):
    """The time for which a request has waited for room counts against its load."""

    def start_deadline(self, request: Request) -> None:
        if not request.reserved > request.history:
            super().start_deadline(request)
