"""Helpers and base classes that several faults or variants share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.adapters.kvref import Manager, values
from kvconform.faults.hooks import Hooked
from kvref.group import Group
from kvref.layers import SlidingWindow
from kvref.pages import NO_PAGE, PagePool, Pages, present
from kvref.request import Request, RequestId


def held(request: Request, group: Group, blocks: range | None = None) -> Pages:
    """The request's pages in a group: all, or those of these blocks."""
    row = request.table.pages[group.index]
    return present(row if blocks is None else row[blocks.start : blocks.stop])


def has_run(request: Request) -> bool:
    """Whether a step of the request has been computed, which publishes its first statistics."""
    return bool(request.totals)


def is_waiting_with_a_hit(request: Request) -> bool:
    """Whether the request has a hit, and has not been granted a token."""
    return request.history > 0 and request.reserved == request.history and not has_run(request)


def on_device(pool: PagePool, pages: Pages) -> Pages:
    """Those of the pages that are not in a lower tier."""
    found: Pages = pages[pool.physical[pages] < pool.size]
    return found


def cached_on_device(pool: PagePool) -> Pages:
    return on_device(pool, np.flatnonzero(pool.cached))


def are_duplicates(ours: Pages, theirs: Pages) -> NDArray[np.bool_]:
    """For each block of two table rows, whether both have a page for it, and not the same one."""
    mask: NDArray[np.bool_] = (ours != theirs) & (ours != NO_PAGE) & (theirs != NO_PAGE)
    return mask


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    """How many leading tokens the two have in common."""
    most = min(len(left), len(right))
    return next((index for index in range(most) if left[index] != right[index]), most)


def without_notices(reservation: protocol.Reservation, topic: str) -> protocol.Reservation:
    notices = [notice for notice in reservation.notices if notice.topic != topic]
    return replace(reservation, notices=notices)


def lose_a_page(group: Group) -> None:
    if group.pool.available:
        group.pool.allocate(1)


def free_again(group: Group, pages: Pages) -> None:
    """Put pages on the free list, whoever holds them, as a double free would."""
    group.pool.device.free.extend(pages.tolist())


def window_sizes(setup: protocol.Setup) -> list[int]:
    return [layer.window for layer in setup.layers if layer.kind == "window"]


def window_of(group: Group) -> int:
    assert isinstance(group.kind, SlidingWindow)
    return group.kind.window


def cache_config(setup: protocol.Setup) -> Mapping[str, Any]:
    config: Mapping[str, Any] = setup.llm_args["kv_cache_config"]
    return config


def reconfigured(
    setup: protocol.Setup, changes: Mapping[str, Any], *, without: Collection[str] = ()
) -> protocol.Setup:
    """Return a copy of the setup with these changes to its `kv_cache_config`.

    A change that is a dict is merged into the section of that name. The keys in `without` go.
    """
    config = {key: value for key, value in cache_config(setup).items() if key not in without}
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    return replace(setup, llm_args={**setup.llm_args, "kv_cache_config": config})


class Misconfigured(Hooked):
    """Runs with `overrides` in its `kv_cache_config`, and declares the traits of one without."""

    overrides: ClassVar[dict[str, Any]]

    def __init__(self, setup: protocol.Setup) -> None:
        self._traits = Manager(replace(setup, connector=None)).layout().traits
        super().__init__(reconfigured(setup, self.overrides))

    def layout(self) -> protocol.Layout:
        return replace(super().layout(), traits=self._traits)


class Rekeyed(Hooked):
    """Caches and looks up each prompt as the one that `as_keyed` makes of it."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return request

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        return super().admit(self.as_keyed(request))

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        keyed = self.as_keyed(protocol.Request("", tokens, scope, media))
        return super().probe(keyed.scope, keyed.tokens, keyed.media)


class Shortsighted(Hooked):
    """Looks up only some leading tokens of a prompt, in admissions and probes alike."""

    def horizon(self, lookup: protocol.Request) -> int:
        """How many leading tokens of the prompt to look up."""
        return len(lookup.tokens)

    def last_stop_up_to(self, length: int) -> int:
        """The longest hit of at most this length that the settings allow."""
        is_partial = self.backend.llm_args.kv_cache_config.enable_partial_reuse
        return length if is_partial else length - length % self.block

    def true_hit(self, lookup: protocol.Request, length: int | None = None) -> int:
        """How many of the first `length` tokens kvref would hit without the horizon."""
        return super().probe(lookup.scope, lookup.tokens[:length], lookup.media)

    def look_up(self, request: Request) -> int:
        tokens = request.tokens
        identity = values.from_identity(request.scope, request.media)
        seen = self.horizon(protocol.Request("", tokens[:-1].tolist(), *identity))
        request.tokens = tokens[: seen + 1]
        branch = super().look_up(request)
        request.tokens = tokens
        return branch

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        lookup = protocol.Request("", tokens, scope, media)
        return self.true_hit(lookup, self.horizon(lookup))


class Publishing(Hooked):
    """Can index tokens whether or not they have been computed."""

    def publish(self, request: Request, length: int) -> None:
        whole = length - length % self.block
        if whole > request.committed and self.allocate(request, whole):
            self.commit(request, whole, copy_tail=False)

    @property
    def commits_each_chunk(self) -> bool:
        return self.reuses and not self.policy.min_snapshot


class Deduplicating(Hooked):
    """A request that commits a block which another holds gives up its own page for that one."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        for group, theirs in zip(self.cached, self.indexed(request, end), strict=True):
            pool, ours = group.pool, request.table.pages[group.index, : len(theirs)]
            duplicates = are_duplicates(ours, theirs)
            duplicates &= pool.physical[theirs] < pool.size
            if duplicates.any():
                pool.lock(theirs[duplicates])
                pool.unlock(ours[duplicates], request.priority)
                ours[duplicates] = theirs[duplicates]


class Evicting(Hooked):
    """Can override what becomes of the pages that a full pool gives up."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.has_evicted = False
        for group in self.groups:
            group.pool.on_evict = partial(self.evict, group)

    def evict(self, group: Group, pages: Pages) -> None:
        self.has_evicted = True
        self.unindex(group, pages)


class Hoarding(Hooked):
    """Can keep a hold on pages that a request's table lets go of."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.hoards: dict[RequestId, list[tuple[Group, Pages]]] = {}

    def hoard(self, request: Request, group: Group, pages: Pages) -> None:
        group.pool.lock(pages)
        self.hoards.setdefault(request.id, []).append((group, pages))

    def give_up_hoard(self, request: RequestId, priority: int = 0) -> None:
        for group, pages in self.hoards.pop(request, ()):
            group.pool.unlock(pages, priority)


class HoardingUntilRelease(Hoarding):
    """Lets go of the pages that it has hoarded for a request when that is released."""

    def release(self, request: str, reason: protocol.Reason) -> None:
        self.give_up_hoard(request)
        super().release(request, reason)


class RemembersPreemptions(Hooked):
    """Knows which request ids have been released as preempted."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.preempted: set[str] = set()

    def release(self, request: str, reason: protocol.Reason) -> None:
        if reason == "preempted":
            self.preempted.add(request)
        super().release(request, reason)
