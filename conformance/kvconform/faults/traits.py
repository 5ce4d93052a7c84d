"""Valid managers that do less than kvref, each in the way that one trait describes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import ClassVar

from kvconform import protocol
from kvconform.faults.bases import HoardingUntilRelease, Shortsighted, has_run, held
from kvconform.faults.hooks import Hooked, Storing
from kvref.cache import Growth
from kvref.connectors import RequestInfo
from kvref.group import blocks_for
from kvref.pages import Pages
from kvref.request import Request


class PublishesWhenFinished(Hooked):
    """Commits nothing until a request ends."""

    declares: ClassVar = {"publishes": "finished", "retention": "unspecified"}

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return super().commit_end(request, closing=closing) if closing else 0


class PublishesAStepLate(Hooked):
    """Commits a chunk of a prompt when the next is reserved."""

    declares: ClassVar = {"publishes": "next_step", "retention": "unspecified"}

    def commit_end(self, request: Request, *, closing: bool) -> int:
        is_early = request.history < request.prompt_length
        return 0 if is_early else super().commit_end(request, closing=closing)

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        whole = request.history - request.history % self.block
        is_due = request.committed < whole and request.history < request.prompt_length
        if span and is_due and has_run(request) and self.reuses and not self.policy.min_snapshot:
            self.commit(request, whole, copy_tail=False)
        return span


class KeepsWindowsOfPromptEnds(Hooked):
    """Caches no stale window page, but for the window at a prompt's last block boundary."""

    declares: ClassVar = {"retention": "prompt_end"}

    def advance(self, request: Request, history: int) -> None:
        last_boundary = (request.prompt_length - 1) // self.block * self.block
        for group in self.windows:
            request.table.drop(group, group.stale(min(history, last_boundary)))
        super().advance(request, history)


class StopsAtForks(Hooked):
    """Commits nothing of a request whose hit has stopped short for want of window pages."""

    declares: ClassVar = {"publishes_past_forks": False}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._stopped: set[Request] = set()

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        self._stopped.discard(request)
        if branch > request.history and not all(group.frees_blocks for group in self.groups):
            self._stopped.add(request)
        return branch

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return 0 if request in self._stopped else super().commit_end(request, closing=closing)


class DropsPreempted(Hooked):
    """Frees the pages that only a preempted request held."""

    declares: ClassVar = {"keeps_preempted": False}

    def release(self, request: str, reason: protocol.Reason) -> None:
        live = self.live.get(request) if reason == "preempted" else None
        rows = [(group, held(live, group)) for group in self.groups] if live else []
        super().release(request, reason)
        for group, pages in rows:
            self.unindex(group, pages[group.pool.locks[pages] == 0])


class KeepsWindows(HoardingUntilRelease):
    """A request holds the pages that have left its window until it ends."""

    declares: ClassVar = {"sheds_windows": False}

    def look_up(self, request: Request) -> int:
        self.give_up_hoard(request.id)
        return super().look_up(request)

    def advance(self, request: Request, history: int) -> None:
        settled = min(history, len(request.tokens) - request.drafts)
        for group in self.windows:
            self.hoard(request, group, held(request, group, group.stale(settled)))
        super().advance(request, history)


class HitsWholeBlocks(Hooked):
    """Declares partial reuse, with a granularity so coarse that no hit ends inside a block."""

    declares: ClassVar = {"hit_granularity": 2**20}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.stop_matching_inside_blocks()


class HitsWholeMedia(Shortsighted):
    """Cuts a hit that ends inside a media item back to the item's start."""

    declares: ClassVar = {"hits_inside_media": False}

    def horizon(self, lookup: protocol.Request) -> int:
        length = super().horizon(lookup)
        for item in reversed(lookup.media):
            if item.start < self.true_hit(lookup, length) < item.stop:
                length = self.last_stop_up_to(item.start)
        return length


class LimitsTokenIds(Shortsighted):
    """Looks up no block that has a token id past its limit."""

    declares: ClassVar = {"token_limit": 2**19}

    def horizon(self, lookup: protocol.Request) -> int:
        for position, token in enumerate(lookup.tokens):
            if token >= self.declares["token_limit"]:
                lookup = replace(lookup, tokens=lookup.tokens[: self.last_stop_up_to(position)])
                break
        return super().horizon(lookup)


class AnnouncesCopies(Hooked):
    """Sends each event twice, as if every block had two copies."""

    declares: ClassVar = {"announces_copies": True}

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        return [event for event in super().take_events() for _ in range(2)]


class StoresPrivately(Hooked):
    """Keeps its entries in a folder of its own, where no other manager looks."""

    declares: ClassVar = {"shares_store": False}

    def __init__(self, setup: protocol.Setup) -> None:
        if setup.store:
            setup = replace(setup, store=Path(mkdtemp(dir=setup.store)))
        super().__init__(setup)


class LoadsWholeChunks(Storing):
    """Loads from its store only up to a multiple of a chunk size."""

    declares: ClassVar = {"store_granularity": 8}

    def offer(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        chunk = math.lcm(self.block, self.declares["store_granularity"])
        end = (len(request.tokens) - 1) // chunk * chunk
        return super().offer(
            replace(request, tokens=request.tokens[: end + 1]), num_computed_tokens
        )


class ReservesMaxTokens(Hooked):
    """From its first grant on, a request holds the pages for all that it may generate."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._lengths: dict[str, int] = {}
        self.set_aside: dict[str, Sequence[Pages]] = {}
        """By request and group of attention, the pages that are not in its table yet."""

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._lengths[request.id] = self.blocks_to_reserve(request)
        return super().admit(request)

    def blocks_to_reserve(self, request: protocol.Request) -> int:
        if request.max_tokens is None:
            return 0
        return blocks_for(len(request.tokens) + request.max_tokens, self.block)

    def fork(self, request: str, child: str) -> bool:
        self._lengths[child] = self._lengths[request]
        return super().fork(request, child)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        name = str(request.id)
        ahead = max(0, self._lengths[name] - blocks_for(length, self.block))
        wanted = super().pages_wanted(request, length, loading=loading)
        is_short = any(g.pool.available < ahead + wanted[g.index] for g in self.attention)
        if is_short and name not in self.set_aside:
            return None
        self.give_back(name)
        growth = super().allocate(request, length, loading=loading)
        self.set_aside[name] = [
            group.pool.allocate(min(ahead, group.pool.available)) for group in self.attention
        ]
        return growth

    def pages_wanted(self, request: Request, length: int, *, loading: bool) -> list[int]:
        wanted = super().pages_wanted(request, length, loading=loading)
        set_aside = self.set_aside.get(str(request.id), ())
        for group, pages in zip(self.attention, set_aside, strict=False):
            wanted[group.index] = max(0, wanted[group.index] - len(pages))
        return wanted

    def give_back(self, request: str) -> None:
        for group, pages in zip(self.attention, self.set_aside.pop(request, ()), strict=False):
            group.pool.unlock(pages)

    def release(self, request: str, reason: protocol.Reason) -> None:
        self.give_back(request)
        super().release(request, reason)
