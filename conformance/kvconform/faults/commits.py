"""Tokens that become reusable too early, too late or never."""

from dataclasses import replace
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults import variants
from kvconform.faults.bases import Misconfigured, Publishing, has_run
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Reason, Setup
from kvref.request import Request, RequestId


@fault(
    "W1",
    "REVERT-1",
    "reverted_chunk_is_not_reusable[block=4,shape=llama,live=on]",
    "vllm#43569",
    variants.PUBLISHES_ON_RESERVE,
)
class RevertLeavesBlocksIndexed(variants.PublishesOnReserve):
    """Blocks are indexed when they are allocated, and stay so if their step never runs."""

    def unpublish(self, request: Request) -> None:
        request.committed = min(request.committed, request.history // self.block * self.block)


@fault(
    "W2",
    "REUSE-1",
    "abort_between_any_two_steps[block=4,steps=0]",
    "text-generation-inference#2489",
)
class ReleaseCachesThePrompt(Publishing):
    """A release caches the whole prompt, computed or not."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        if self.commits_each_chunk and live.history < live.prompt_length:
            self.publish(live, live.prompt_length)
        super().release(request, reason)


@fault(
    "first-chunk-commits-the-prompt",
    "REUSE-1",
    "admitted_prompt_is_not_yet_reusable[block=4,edge=0]",
)
class FirstChunkCommitsThePrompt(Publishing):
    """The whole prompt is indexed once its first chunk has run."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        if self.commits_each_chunk and history < request.prompt_length:
            self.publish(request, request.prompt_length)


@fault(
    "K8",
    "REUSE-6",
    "next_turn_begins_with_the_reply[block=4,edge=0,policy=all_reusable,partial=off]",
    "sglang#16521",
)
class ReplyIsNotCommitted(Hooked):
    """Only the prompt is indexed, although `reuses_generated` is declared."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return min(super().commit_end(request, closing=closing), request.prompt_length)


@fault(
    "sampled-token-is-committed",
    "REUSE-6",
    "next_turn_begins_with_the_reply[block=4,edge=-1,policy=all_reusable,partial=off]",
)
class SampledTokenIsCommitted(Publishing):
    """A request's last sampled token is indexed, although it has no KV."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        has_slot = end % self.block and end >= request.prompt_length
        return len(request.tokens) if closing and has_slot and self.commits_each_chunk else end


@fault(
    "chunks-wait-for-the-last",
    "POLICY-1",
    "all_reusable_commits_each_chunk[block=4,chunk=block,partial=on]",
)
class ChunksWaitForTheLast(Publishing):
    """`all_reusable` commits nothing before the final chunk."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        early = self.commits_each_chunk and request.history < request.prompt_length
        return 0 if early else super().commit_end(request, closing=closing)


@fault(
    "chunk-commits-its-tail",
    "POLICY-2",
    "all_reusable_commits_each_chunk[block=16,chunk=long,partial=on]",
)
class ChunkCommitsItsTail(Hooked):
    """`all_reusable` commits the partial block of a chunk that is not the last."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return super().commit_end(
            request, closing=closing or request.history < request.prompt_length
        )


@fault(
    "policy-is-ignored",
    "POLICY-2",
    "nothing_is_committed_before_the_final_chunk[block=4,chunk=long,policy=per_request]",
)
class PolicyIsIgnored(Misconfigured):
    """Every policy acts as `all_reusable`."""

    overrides: ClassVar[dict[str, Any]] = {"block_reuse_config": {"policy": "all_reusable"}}


@fault(
    "commit-waits-for-release",
    "POLICY-3",
    "whole_prompt_is_reusable_while_its_request_decodes[block=4,edge=0,policy=per_request,partial=on]",
)
class CommitWaitsForRelease(Hooked):
    """A delayed policy commits the prompt only when its request ends."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if not self.policy.min_snapshot or self.states or self.windows:
            return super().commit_end(request, closing=closing)
        return request.prompt_length if closing and request.history >= request.prompt_length else 0


@fault(
    "tail-is-not-committed",
    "POLICY-3",
    "whole_prompt_is_reusable_while_its_request_decodes[block=16,edge=1,policy=per_conversation,partial=on]",
)
class TailIsNotCommitted(Hooked):
    """The final chunk commits only whole blocks."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        return end if closing else end - end % self.block


@fault(
    "cancel-commits",
    "POLICY-2",
    "cancel_in_mid_prefill[block=4,policy=per_request,reason=preempted,partial=on]",
)
class CancelCommits(Hooked):
    """A delayed policy commits what a request had computed when it was cancelled."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if closing and self.policy.min_snapshot and request.history < request.prompt_length:
            return request.history
        return super().commit_end(request, closing=closing)


@fault(
    "hit-makes-commits-eager",
    "POLICY-2",
    "delayed_commit_builds_on_a_hit[block=1,policy=per_request,partial=on]",
)
class HitMakesCommitsEager(Hooked):
    """A delayed policy commits each chunk of a request that began with a hit."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if request.committed and request.history < request.prompt_length and not self.states:
            return request.history - request.history % self.block
        return super().commit_end(request, closing=closing)


@fault(
    "tail-is-copied-without-room",
    "CALL-1",
    "commit_with_no_room_for_a_copy_of_the_tail[block=4,policy=per_request]",
)
class TailIsCopiedWithoutRoom(Hooked):
    """A commit takes a page for the copy of its tail without asking whether there is one."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        pool = self.groups[0].pool
        if copy_tail and end % self.block and not pool.available:
            pool.allocate(1)
        super().commit(request, end, copy_tail=copy_tail)


@fault(
    "prefill-only-is-ignored",
    "SNAP-5",
    "final_chunk_of_a_prefill_server_is_moved[shape=llama,block=4,policy=per_request]",
)
class PrefillOnlyIsIgnored(Hooked):
    """The last page of a `prefill_only` request is copied like any other."""

    def admit(self, request: protocol.Request) -> int | Admission:
        return super().admit(replace(request, prefill_only=False))


@fault("prefill-only-is-not-committed", "SNAP-2", "golden[s22-prefill-only]")
class PrefillOnlyIsNotCommitted(Hooked):
    """The final chunk of a `prefill_only` request is neither moved into the cache nor copied."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        is_final = request.prefill_only and request.history == request.prompt_length
        return 0 if is_final else super().commit_end(request, closing=closing)


@fault(
    "unfinished-prefill-is-stored-whole",
    "REUSE-1",
    "cancel_in_mid_prefill[block=1,policy=all_reusable,reason=aborted,partial=off]",
    "TensorRT-LLM#12673",
)
class UnfinishedPrefillIsStoredWhole(Publishing):
    """A request that ends between two chunks of its prompt is indexed by the length of the prompt,
    and not by how much of it has been computed."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        if self.commits_each_chunk and has_run(live) and live.history < live.prompt_length:
            self.publish(live, live.prompt_length - 1)
        super().release(request, reason)


@fault("full-hit-breaks-the-chain", "PART-1", "random_walks[about=core,block=4]", "vllm#11186")
class FullHitBreaksTheChain(Hooked):
    """After a prompt of whole blocks that were all cached, the reply is never reusable."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._fully_hit: dict[RequestId, bool] = {}

    def look_up(self, request: Request) -> int:
        length = request.prompt_length
        self._fully_hit[request.id] = self.indexed(request, length).shape[1] * self.block == length
        return super().look_up(request)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        return min(end, request.prompt_length) if self._fully_hit[request.id] else end
