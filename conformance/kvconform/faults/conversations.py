"""Records that are released too early, too late or for the wrong turn."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import (
    Misconfigured,
    Rekeyed,
    cache_config,
    held,
    reconfigured,
    without_notices,
)
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Reason, Reservation, Setup
from kvref.cache import Growth
from kvref.request import Request


@fault(
    "conversation-is-in-the-key", "CONV-1", "page_that_two_conversations_list[shape=gemma,edge=0]"
)
class ConversationIsInTheKey(Hooked):
    """A turn hits only on what the same conversation, or a request with none, has computed."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._owners: dict[int, str] = {}

    def admit(self, request: protocol.Request) -> int | Admission:
        name = request.conversation
        if name and self._owners.setdefault(request.tokens[0], name) != name:
            request = replace(request, scope=replace(request.scope, salt=name))
        return super().admit(request)


@fault(
    "no-id-is-one-conversation",
    "CONV-1",
    "requests_without_a_conversation_free_nothing[shape=gemma,edge=0]",
)
class NoIdIsOneConversation(Hooked):
    """Requests without a conversation id are turns of one conversation."""

    def admit(self, request: protocol.Request) -> int | Admission:
        return super().admit(replace(request, conversation=request.conversation or "None"))


@fault(
    "only-one-turn-is-kept",
    "CONV-2",
    "only_the_last_turns_are_kept[shape=mamba-hybrid,turns=2,edge=0,partial=on]",
)
class OnlyOneTurnIsKept(Misconfigured):
    """`max_num_turns` is always 1."""

    overrides: ClassVar[dict[str, Any]] = {"block_reuse_config": {"max_num_turns": 1}}


@fault(
    "one-turn-too-many-is-kept",
    "CONV-3",
    "only_the_last_turns_are_kept[shape=gemma,turns=1,edge=-1,partial=on]",
)
class OneTurnTooManyIsKept(Hooked):
    """A conversation keeps one record more than `max_num_turns`."""

    def __init__(self, setup: Setup) -> None:
        turns = cache_config(setup).get("block_reuse_config", {}).get("max_num_turns", 1)
        super().__init__(reconfigured(setup, {"block_reuse_config": {"max_num_turns": turns + 1}}))


@fault(
    "divergent-turn-is-not-tracked",
    "CONV-3",
    "divergent_turn_releases_the_oldest_record[shape=gemma,turns=1,start=elsewhere]",
)
class DivergentTurnIsNotTracked(Hooked):
    """A turn counts only if it extends the one before."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._last: dict[str, list[int]] = {}

    def admit(self, request: protocol.Request) -> int | Admission:
        if name := request.conversation:
            last = self._last.get(name, [])
            if request.tokens[: len(last)] != last:
                return super().admit(replace(request, conversation=None))
            self._last[name] = request.tokens
        return super().admit(request)


@fault(
    "M6",
    "REUSE-1",
    "divergent_turn_releases_the_oldest_record[shape=gemma,turns=1,start=first-turn]",
    "llama.cpp#20671, llama.cpp#24411",
)
class CheckpointOutlivesAnEdit(Rekeyed):
    """A conversation's checkpoint stays usable although the next turn diverges before it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._last: dict[str, list[int]] = {}

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        if not (name := request.conversation) or not (self.states or self.windows):
            return request
        last, tokens = self._last.get(name, []), request.tokens
        if last[:1] == tokens[:1] and len(last) <= len(tokens):
            tokens = last + tokens[len(last) :]
        self._last[name] = tokens
        return replace(request, tokens=tokens)


@fault(
    "cancel-releases-the-records",
    "CONV-2",
    "cancelled_turn_leaves_the_records_alone[shape=gemma,ran=0,reason=aborted]",
)
class CancelReleasesTheRecords(Hooked):
    """A turn that is cancelled in its prefill takes the earlier records with it."""

    def release(self, request: str, reason: Reason) -> None:
        name = self.live[request].conversation
        super().release(request, reason)
        if name:
            self.close_conversation(name)


@fault("L7", "PAGE-3", "turn_that_cannot_fit_leaves_the_records_alone[shape=gemma]", "sglang#22273")
class RefusedTurnLosesTheRecords(Hooked):
    """A turn that is refused for its length overwrites the note of which pages are kept."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        if answer is Admission.REFUSED and request.conversation:
            for group in self.groups:
                group.pool.lock(np.flatnonzero(group.pool.retained))
        return answer


@fault(
    "refusal-releases-the-records",
    "CONV-2",
    "turn_that_cannot_fit_leaves_the_records_alone[shape=gemma]",
)
class RefusalReleasesTheRecords(Hooked):
    """A turn that is refused for its length closes its conversation."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        if answer is Admission.REFUSED and request.conversation:
            self.close_conversation(request.conversation)
        return answer


@fault(
    "turn-ends-at-release",
    "CONV-3",
    "turn_counts_once_its_prefill_has_ended[shape=gemma,edge=0,ending=aborted]",
)
class TurnEndsAtRelease(Hooked):
    """A turn stays active, and leaves no record, until its request ends."""

    def advance(self, request: Request, history: int) -> None:
        name, request.conversation = request.conversation, None
        super().advance(request, history)
        request.conversation = name

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        if live.conversation and live.history >= live.prompt_length:
            self.conversations.end_turn(live, self.backend.record_committed_blocks(request))
        super().release(request, reason)


@fault(
    "release-ignores-other-records",
    "CONV-2",
    "page_that_two_conversations_list[shape=gemma,edge=0]",
)
class ReleaseIgnoresOtherRecords(Hooked):
    """The first record to be released frees a page that another lists too."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        for group in self.groups:
            group.pool.retained[group.pool.retained > 1] = 1


@fault(
    "release-frees-held-pages",
    "KV-2",
    "page_that_a_request_holds_is_not_freed[shape=gemma,started=on]",
)
class ReleaseFreesHeldPages(Hooked):
    """Releasing a record frees its pages although another request holds them."""

    def advance(self, request: Request, history: int) -> None:
        listed = [np.flatnonzero(g.pool.retained) for g in self.groups]
        super().advance(request, history)
        for group, pages in zip(self.groups, listed, strict=True):
            pool = group.pool
            pages = np.setdiff1d(pages[pool.retained[pages] == 0], held(request, group))
            if len(busy := pages[pool.locks[pages] > 0]):
                self.unindex(group, busy)
                pool.locks[busy] = 1
                pool.unlock(busy)


@fault("overlap-is-silent", "CONV-4", "overlapping_turns[shape=gemma,earlier=on,order=aabBa]")
class OverlapIsSilent(Hooked):
    """An overlapping turn gives no warning."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        return without_notices(super().reserve(wanted), "overlap")


@fault(
    "records-pin-pages",
    "CONV-5",
    "abandoned_conversations_never_cause_a_refusal[shape=gemma,turns=1]",
)
class RecordsPinPages(Hooked):
    """Pages that a record lists do not count as room."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        wanted = self.pages_wanted(request, length, loading=loading)
        for group, count in zip(self.groups, wanted, strict=True):
            pinned = int(((group.pool.retained > 0) & (group.pool.locks == 0)).sum())
            if pinned and count > group.pool.available - pinned:
                return None
        return super().allocate(request, length, loading=loading)


@fault(
    "close-does-nothing", "CONV-7", "closing_releases_every_record[shape=gemma,turns=1,active=on]"
)
class CloseDoesNothing(Hooked):
    """Closing a conversation leaves its records."""

    def close_conversation(self, conversation: str) -> None:
        return


@fault("per-request-tracks-turns", "HYB-2", "golden[s08-per-request-keeps-it]")
class PerRequestTracksTurns(Hooked):
    """`per_request` releases outdated turns, as `per_conversation` does."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        if isinstance(answer, int) and request.conversation and self.policy.name == "per_request":
            self.conversations.begin_turn(request.conversation, self.live[request.id])
        return answer


@fault(
    "cancelled-turn-stays-active",
    "CONV-4",
    "cancelled_turn_leaves_the_records_alone[shape=gemma,ran=0,reason=aborted]",
)
class CancelledTurnStaysActive(Hooked):
    """A turn that is cancelled in its prefill stays active, so the next one is an overlap."""

    def release(self, request: str, reason: Reason) -> None:
        self.live[request].conversation = None
        super().release(request, reason)


@fault(
    "overlap-outlives-its-conversation",
    "CALL-1",
    "overlapping_turns[shape=gemma,earlier=off,order=aabAbb]",
)
class OverlapOutlivesItsConversation(Hooked):
    """A conversation with no record is forgotten when its turn ends. A request that overlapped
    that turn still looks for it, once its own prefill ends."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._overlapping: dict[Request, str] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        admitted = self.live.get(request.id)
        is_tracking = self.policy.min_snapshot and self.policy.name == "per_conversation"
        if admitted and is_tracking and request.conversation and not admitted.conversation:
            self._overlapping[admitted] = request.conversation
        return answer

    def advance(self, request: Request, history: int) -> None:
        name = self._overlapping.pop(request, None) if history >= request.prompt_length else None
        if name and not self.knows_conversation(name):
            raise KeyError(name)
        super().advance(request, history)


@fault(
    "overlap-outlives-a-turn-without-a-record",
    "CALL-1",
    "first_turns_of_a_conversation_share_a_step[shape=mamba-hybrid,snapshots=none,first=a]",
)
class OverlapOutlivesATurnWithoutARecord(OverlapOutlivesItsConversation):
    """A request that overlapped a turn which left no record looks for their forgotten conversation
    once its own prefill ends. Any release in between hides the fault."""

    def release(self, request: str, reason: protocol.Reason) -> None:
        self._overlapping.clear()
        super().release(request, reason)
