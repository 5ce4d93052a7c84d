"""Wrong answers about what fits, and about what is left to compute."""

from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import (
    RemembersPreemptions,
    has_run,
    held,
    is_waiting_with_a_hit,
    lose_a_page,
    window_of,
)
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Setup
from kvref.cache import Growth
from kvref.group import Group
from kvref.pages import NO_PAGE
from kvref.request import Request


@fault(
    "B1",
    "REUSE-2",
    "last_prompt_token_is_computed[block=4,blocks=1,edge=0]",
    "nano-vllm#114, mlx-lm#1581",
)
class HitCoversThePrompt(Hooked):
    """A prompt that is cached to its end is left with nothing to compute."""

    def admit(self, request: protocol.Request) -> int | Admission:
        matched = self.probe(request.scope, request.tokens, request.media)
        hit = super().admit(request)
        return matched if matched == len(request.tokens) and isinstance(hit, int) else hit


@fault("B2", "CALL-1", "hit_whose_remainder_does_not_fit[block=4,partial=on]", "vllm#6849")
class HitCountsAsRoom(Hooked):
    """The idle pages of a hit count as room for the rest of the prompt too."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        pool, needed = self.groups[0].pool, self.pages_wanted(request, length, loading=loading)[0]
        growth = super().allocate(request, length, loading=loading)
        own = int((pool.locks[held(request, self.groups[0])] == 1).sum())
        if not growth and is_waiting_with_a_hit(request) and needed <= pool.available + own:
            pool.allocate(needed)
        return growth


@fault(
    "B4", "CALL-2", "preempt_between_any_two_steps[block=4,steps=1,evicted=off]", "nano-vllm#211"
)
class CountIsFixedBeforeTheHit(RemembersPreemptions):
    """A preempted request that hits its own blocks is still granted as many tokens as before."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if span and request.id in self.preempted:
            self.preempted.remove(str(request.id))
            return range(span.start, span.start + span.stop)
        return span


@fault(
    "B5",
    "PAGE-2",
    "windows_and_states_slide_through_prefill_and_decode[shape=state-only,block=16,chunk=short]",
    "vllm#40707, vllm#51603",
)
class ChunkIsRoundedToNothing(Hooked):
    """A recurrent model's chunk is rounded down to whole blocks, even to none."""

    def grant(self, request: Request, count: int) -> range | None:
        if self.states and request.reserved + count < request.prompt_length:
            count -= (request.reserved + count) % self.block
        return super().grant(request, count) if count > 0 else None


@fault("G2", "PAGE-2", "request_may_fill_the_whole_pool[block=4,chunk=long]", "vllm#47272")
class NullBlockCountsAsUsable(Hooked):
    """One page is a null block, and is reported as free."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        lose_a_page(self.groups[0])

    def usage(self) -> list[protocol.Usage]:
        first, *others = super().usage()
        return [replace(first, in_use=first.in_use - 1, free=first.free + 1), *others]


@fault(
    "refused-decode-is-never-retried",
    "PAGE-2",
    "refused_decode_goes_on_once_there_is_room[block=4]",
)
class RefusedDecodeIsNeverRetried(Hooked):
    """A request that once found no page for a generated token is skipped from then on."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._skipped: set[Request] = set()

    def grant(self, request: Request, count: int) -> range | None:
        span = None if request in self._skipped else super().grant(request, count)
        if not span and request.history >= request.prompt_length:
            self._skipped.add(request)
        return span


@fault("batch-is-granted-whole", "PAGE-1", "batch_that_only_partly_fits[block=4,chunk=long]")
class BatchIsGrantedWhole(Hooked):
    """Once one request of a batch has pages, the rest are granted tokens with or without."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if not span and any(other.reserved > other.history for other in self.live.values()):
            span = range(request.reserved, min(request.reserved + count, len(request.tokens)))
            request.reserved = span.stop
        return span


@fault("oversized-prompt-raises", "CALL-1", "prompt_longer_than_the_pool[block=4,chunk=long]")
class OversizedPromptRaises(Hooked):
    """A prompt that can never fit raises, and is not refused."""

    def admit(self, request: protocol.Request) -> int | Admission:
        if (answer := super().admit(request)) is Admission.REFUSED:
            raise MemoryError(f"no room for {len(request.tokens)} tokens")
        return answer


@fault("full-pool-takes-a-live-page", "KV-2", "refusal_leaves_live_data_intact[block=4,edge=0]")
class FullPoolTakesALivePage(Hooked):
    """With no page left, a new request is given the first page of the oldest live one."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        group, oldest = self.groups[0], next(iter(self.live.values()))
        if not (group.pool.available or request.reserved) and oldest is not request:
            request.table.extend(held(oldest, group)[None, :1])
            group.pool.lock(held(request, group))
        return super().allocate(request, length, loading=loading)


@fault("swap-in-ignores-new-tokens", "CALL-1", "warm_walks[number=4]", "vllm#8824")
class SwapInIgnoresNewTokens(Hooked):
    """A suspended request is resumed if its old pages fit, whatever its next tokens need."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        if growth or request.resident or not has_run(request):
            return growth
        cold = [len(pages) for pages in request.table.off_device()]
        if not any(cold) or any(cold[g.index] > g.pool.available for g in self.groups):
            return None
        wanted = self.pages_wanted(request, length, loading=loading)
        request.table.onboard()
        request.resident = True
        request.table.grow(length, request.table.vacancies(length, loading=loading))
        return Growth(wanted, copied=False)


@fault(
    "aligned-prompt-is-credited-its-last-block",
    "CALL-1",
    "warm_walks[number=0]",
    "TensorRT-LLM#12404",
)
class AlignedPromptIsCreditedItsLastBlock(Hooked):
    """A prompt of whole blocks that running requests hold is thought to need no page, though its
    last token must be computed again. If there is none, it crashes instead of waiting."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        blocks, rest = divmod(request.prompt_length, self.block)
        if growth is None and not (rest or has_run(request) or loading or self.states):
            table = self.indexed(request, request.prompt_length)
            if table.shape[1] == blocks and all(
                page != NO_PAGE and self._is_held_by_another(request, group, page)
                for group, page in zip(self.groups, table[:, -1], strict=True)
            ):
                raise RuntimeError("the pool has no page for a request that was scheduled")
        return growth

    @staticmethod
    def _is_held_by_another(request: Request, group: Group, page: int) -> bool:
        own_locks = 1 if page in held(request, group) else 0
        return bool(group.pool.locks[page] > own_locks)


@fault("room-is-checked-for-one-window", "CALL-1", "warm_walks[number=18]", "vllm#17834")
class RoomCheckedForOneWindow(Hooked):
    """In a model with one window for all layers, a first prefill step goes ahead if a window's
    worth of pages is available, though it takes a page for every block."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        if growth or loading or has_run(request) or not len(self.groups) == len(self.windows) == 1:
            return growth
        (wanted,) = self.pages_wanted(request, length, loading=False)
        most = window_of(self.groups[0]) // self.block + 2
        if most <= self.groups[0].pool.available < wanted:
            request.table.grow(length, request.table.vacancies(length, loading=False))
            return Growth([wanted], copied=False)
        return None
