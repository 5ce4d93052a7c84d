"""Lower tiers that take in, keep or count the wrong pages."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from kvconform import protocol
from kvconform.faults.bases import cache_config, cached_on_device, reconfigured
from kvconform.faults.hooks import Hooked, Tiered
from kvconform.faults.part_hooks import Releasing
from kvconform.faults.registry import fault
from kvconform.protocol import Setup
from kvref.keys import TOKEN_BYTES
from kvref.pages import PagePool, Tier
from kvref.request import Request


@fault(
    "victims-are-dropped",
    "TIER-1",
    "evicted_prefix_comes_back_from_a_lower_tier[host=3,disk=64,shape=llama,edge=0]",
)
class VictimsAreDropped(Tiered):
    """What the device evicts is dropped, although a lower tier has room."""

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        while (short := count - len(tier.free)) > 0:
            pool.on_evict(tier.idle.peek(short))


@fault("E4", "TIER-3", "full_tier_drops_only_its_oldest[disk=16]", "sglang#4987")
class HostEvictionNeverStops(Tiered):
    """Eviction from the host never counts what it has freed, so it frees all that it can."""

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        is_full_host = tier is pool.device.below and count > len(tier.free)
        super().make_room(pool, tier, tier.available if is_full_host else count)


@fault(
    "emptied-host-page-queues-last",
    "TIER-3",
    "full_tier_refills_the_page_that_a_hit_has_emptied[host=4]",
    "TensorRT-LLM#18868",
)
class EmptiedHostPageQueuesLast(Tiered):
    """A host page that an onboard has emptied is used only after those that hold blocks."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._has_been_full: set[Tier] = set()

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        if count > len(tier.free):
            self._has_been_full.add(tier)
            host = tier.below if tier is pool.device else None
            if host and host in self._has_been_full and host.free and host.idle.length:
                super().make_room(pool, host, len(host.free) + 1)
        super().make_room(pool, tier, count)


class Offloading(Tiered):
    """Counts, by pool, the cached pages that have left the device to make room."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.offloaded: Counter[PagePool] = Counter()

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        if tier is not pool.device or len(tier.free) >= count:
            super().make_room(pool, tier, count)
            return
        cached = cached_on_device(pool)
        super().make_room(pool, tier, count)
        self.offloaded[pool] += len(pool.off_device(cached))


@fault(
    "events-crash-after-an-offload",
    "CALL-1",
    "under_conditions[probe_counts_every_token_it_is_given,row=14]",
    "TensorRT-LLM#4666",
)
class EventsCrashAfterAnOffload(Offloading):
    """The event for a block that changes tiers has no change of priority, which the code that
    hands events out takes for granted."""

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        events = super().take_events()
        moved, self.offloaded = self.offloaded.total(), Counter()
        if moved and self.event_log:
            raise AttributeError("an event has no priority")
        return events


@fault(
    "inner-window-pages-skip-the-host",
    "TIER-1",
    "evicted_prefix_comes_back_from_a_lower_tier[disk=64,shape=gemma,edge=0]",
    "sglang#29204",
)
class InnerWindowPagesSkipTheHost(Tiered):
    """Beside full attention, a window page that lies inside a cached sequence, and not at its end,
    is dropped on eviction from the device instead of being offloaded."""

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        group = next((group for group in self.windows if group.pool is pool), None)
        if group and tier is pool.device and not all(g.frees_blocks for g in self.groups):
            while len(tier.free) < count:
                victim = tier.idle.peek(1)
                [(node, block)] = self.places(group, victim)
                end = node.start * self.block + len(node.key) // TOKEN_BYTES
                if node.children or block in group.stale(end):
                    self.unindex(group, victim)
                else:
                    super().make_room(pool, tier, len(tier.free) + 1)
        super().make_room(pool, tier, count)


@fault(
    "offload-is-booked-to-the-wrong-tier",
    "PAGE-4",
    "lower_tier_keeps_caches_apart[field=media,host=96]",
    "TensorRT-LLM#12834",
)
class OffloadIsBookedToTheWrongTier(Offloading):
    """A page that is offloaded to make room is booked after it has changed tiers, so each one
    leaves the device's free count one too high and the next tier's one too low."""

    def usage(self) -> list[protocol.Usage]:
        pools = super().usage()
        for group in self.groups:
            if drift := self.offloaded[group.pool]:
                for index, by in (group.index, drift), (len(self.groups) + group.index, -drift):
                    was = pools[index]
                    pools[index] = protocol.Usage(was.in_use - by, was.cached, was.free + by)
        return pools


@fault(
    "host-tier-overruns-its-quota",
    "CALL-3",
    "lower_tier_stays_within_its_quota[host=64]",
    "FastDeploy#6438",
)
class HostTierOverrunsItsQuota(Hooked):
    """Divides the host quota by the bytes of a block's keys alone, so with values the tier takes
    twice the memory that it was given."""

    def __init__(self, setup: Setup) -> None:
        if quota := cache_config(setup).get("host_cache_size"):
            keys = replace(setup, layers=[replace(x, keys_only=True) for x in setup.layers])
            blocks = quota // keys.block_bytes
            setup = reconfigured(setup, {"host_cache_size": blocks * setup.block_bytes})
        super().__init__(setup)


@fault(
    "chunks-age-separately",
    "TIER-3",
    "prefix_shrinks_from_its_tail_across_tiers[host=2,chunk=block]",
    "LMCache#4867",
)
class ChunksAgeSeparately(Releasing):
    """With a lower tier, pages are put in line tail first only within the hit and each prefill
    chunk. The earliest chunk goes first, and the later ones are of no use without it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._starts: dict[Request, list[int]] = {}

    def advance(self, request: Request, history: int) -> None:
        if self.groups[0].pool.device.below and request.history < request.prompt_length:
            self._starts.setdefault(request, [0]).append(request.history // self.block)
        super().advance(request, history)

    def give_back(self, request: Request) -> None:
        for start, stop in pairwise(self._starts.pop(request, ())):
            for group in self.groups:
                request.table.drop(group, range(start, stop))
        super().give_back(request)
