"""Managers that mishandle groups with blocks of different sizes, or one that is never cached."""

from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import Rekeyed
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvref.request import Request


@fault(
    "large-block-has-a-small-key",
    "GROUP-1",
    "prompts_part_inside_the_largest_block[shape=small-window-blocks,block=4,quarters=2]",
    "kvcached#446",
)
class LargeBlockHasASmallKey(Rekeyed):
    """A large block is known by the hash of the first small block in it."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        small = min(layer.tokens_per_block or self.block for layer in self.setup.layers)
        tokens = [t if at % self.block < small else 0 for at, t in enumerate(request.tokens)]
        return replace(request, tokens=tokens)


@fault(
    "uncached-group-is-looked-up",
    "GROUP-2",
    "uncached_group_leaves_the_hit_whole[shape=uncached-window,edge=-1]",
)
class UncachedGroupIsLookedUp(Hooked):
    """A hit is the least of all groups' matches, and a group that is never cached has none."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        if len(self.cached) < len(self.groups):
            self.drop_hit(request)
        return branch
