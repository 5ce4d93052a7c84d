"""Managers that go wrong only when several requests take their steps in some rare order."""

from kvconform.faults.bases import has_run, held
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason
from kvref.pages import NO_PAGE
from kvref.request import Request


@fault(
    "overtaken-prefill-leaks",
    "PAGE-4",
    "every_order_of_two_requests[first=short,shape=short-window,policy=per_conversation]",
)
class OvertakenPrefillLeaks(Hooked):
    """A page is never freed if, between two chunks, a request that has since left committed it."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        group, block = self.groups[0], request.committed // self.block
        theirs = self.indexed(request, end)[0, block : block + 1]
        is_idle = len(theirs) and theirs[0] != NO_PAGE and not group.pool.locks[theirs[0]]
        if is_idle and has_run(request) and request.committed < request.prompt_length:
            group.pool.lock(theirs)
        super().commit(request, end, copy_tail=copy_tail)


@fault("starved-sharer-leaks", "PAGE-4", "every_order_of_three_requests")
class StarvedSharerLeaks(Hooked):
    """A request that found no room keeps its hit for ever if it leaves last."""

    starved: Request | None = None

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if span is None and len(self.live) > 2:
            self.starved = request
        return span

    def release(self, request: str, reason: Reason) -> None:
        if list(self.live.values()) == [self.starved]:
            self.groups[0].pool.lock(held(self.live[request], self.groups[0]))
        super().release(request, reason)


@fault("save-during-a-load-leaks", "PAGE-3", "random_walks[about=connector,block=2]")
class SaveDuringALoadLeaks(Hooked):
    """A request that asks for a save while another's load is under way never frees its pages."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if self.link and self.link.loading and self.is_saving(request):
            del self.leaving[request]
