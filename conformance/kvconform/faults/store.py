"""Managers whose own store keeps the wrong KV, or keeps it under the wrong name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kvconform import protocol
from kvconform.faults.bases import Rekeyed, cache_config, has_run
from kvconform.faults.hooks import Hooked, Storing, in_scope
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.protocol import Reason, Setup
from kvref.connectors import RequestData, RequestInfo
from kvref.group import Group
from kvref.keys import ReuseScope
from kvref.request import Request, RequestId


@fault(
    "G4",
    "STORE-2",
    "store_serves_only_its_own_model[shape=llama,block=4]",
    "lmdeploy#4930",
    WITH_TENSORS,
)
class StoreKeyOmitsTheModel(Hooked):
    """The store's keys do not say which weights computed the KV."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(replace(setup, model="any"))


@fault(
    "store-key-omits-media", "STORE-2", "store_keeps_caches_apart[field=media]", base=WITH_TENSORS
)
class StoreKeyOmitsMedia(Rekeyed):
    """With the store attached, a prompt is known by its tokens and scope alone."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        return replace(request, media=()) if self.setup.store else request


@fault(
    "store-skips-the-last-block",
    "STORE-1",
    "store_serves_only_its_own_model[shape=llama,block=4]",
    base=WITH_TENSORS,
)
class StoreSkipsTheLastBlock(Storing):
    """A block that ends exactly where its step does is never saved."""

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        blocks = super().to_save(data, group)
        return [block for block in blocks if (block + 1) * self.block < data.scheduled.stop]


@fault(
    "M5",
    "KV-1",
    "store_is_read_at_every_boundary[shape=three-kinds,chunk=short]",
    "vllm#51358, LMCache#5004",
    WITH_TENSORS,
)
class StateIsSavedByPosition(Storing):
    """A chunk that jumps a boundary saves, for it, the page that the table once had there."""

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        blocks, step = super().to_save(data, group), data.scheduled
        began_in = step.start // self.block
        jumps = step.start % self.block and (began_in + 1) * self.block < step.stop
        return [began_in, *blocks] if group.kind.is_recurrent and jumps else blocks


@fault(
    "disk-tier-ignores-the-model",
    "TIER-2",
    "disk_folder_is_shared_with_another_model",
    base=WITH_TENSORS,
)
class DiskTierIgnoresTheModel(Hooked):
    """The disk tier finds any file in its folder that has the name of a prompt's block."""

    def __init__(self, setup: Setup) -> None:
        folder = cache_config(setup).get("disk_cache_path")
        super().__init__(replace(setup, store=Path(folder), model="any") if folder else setup)


@fault(
    "reverted-step-is-saved",
    "REVERT-1",
    "store_gets_nothing_from_a_reverted_step[shape=llama]",
    base=WITH_TENSORS,
)
class RevertedStepIsSaved(Hooked):
    """The saves that were planned for a step are made although it never ran."""

    def revert(self, granted: Mapping[str, range]) -> None:
        if self.link and self.setup.store:
            self.link.worker.computed_requests = set(granted)
            self.link.worker.wait_for_save(self.link.stream)
        super().revert(granted)


@fault(
    "sampled-token-is-saved",
    "KV-1",
    "store_gets_no_token_that_was_only_sampled[edge=-1,reason=finished]",
    "vllm#54288",
    WITH_TENSORS,
)
class SampledTokenIsSaved(Hooked):
    """At a request's end the store saves a block that ends with a token which never ran."""

    def release(self, request: str, reason: protocol.Reason) -> None:
        ending = self.live[request]
        step = range(ending.history, len(ending.tokens))
        completes_a_block = len(step) == 1 and not step.stop % self.block and self.block > 1
        if self.link and self.setup.store and completes_a_block and has_run(ending):
            self.link.begin_step({ending: step})
            self.link.end_step({request})
        super().release(request, reason)


@fault(
    "held-back-block-is-never-saved",
    "STORE-1",
    "under_conditions[snapshots_are_committed_in_mid_prefill,row=220]",
    "vllm#46972",
    WITH_TENSORS,
)
class HeldBackBlockNeverSaved(Storing):
    """With speculative decoding, each step holds its last whole block back from the store, and the
    cursor moves past that block all the same."""

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        blocks = super().to_save(data, group)
        return blocks[:-1] if self.setup.max_drafts else blocks


@fault(
    "store-key-omits-the-scope",
    "SCOPE-1",
    "under_conditions[near_scopes_share_only_when_equal,row=1]",
    "sglang#38577",
    WITH_TENSORS,
)
class StoreKeysOmitTheScope(Storing):
    """The names of stored blocks leave out the adapter and the salt. The local index has both."""

    def block_names(self, request: Request, length: int) -> list[int]:
        return super().block_names(in_scope(request, ReuseScope()), length)


@fault(
    "store-key-omits-the-salt",
    "STORE-2",
    "store_keeps_evicted_caches_apart[field=salt]",
    base=WITH_TENSORS,
)
class StoreKeysOmitTheSalt(Storing):
    """The names of stored blocks have the adapter, and leave out the salt."""

    def block_names(self, request: Request, length: int) -> list[int]:
        return super().block_names(in_scope(request, ReuseScope(request.scope.lora_id)), length)


@fault(
    "store-key-omits-the-adapter",
    "STORE-2",
    "store_keeps_evicted_caches_apart[field=lora]",
    base=WITH_TENSORS,
)
class StoreKeysOmitTheAdapter(Storing):
    """The names of stored blocks have the salt, and leave out the adapter."""

    def block_names(self, request: Request, length: int) -> list[int]:
        return super().block_names(in_scope(request, ReuseScope(salt=request.scope.salt)), length)


@fault(
    "store-key-omits-the-prefix",
    "KV-1",
    "stored_block_is_no_hit_after_another_prefix",
    base=WITH_TENSORS,
)
class StoreKeysOmitThePrefix(Storing):
    """A stored block is named by its own tokens, and not by those before it."""

    def block_names(self, request: Request, length: int) -> list[int]:
        starts = range(0, len(super().block_names(request, length)) * self.block, self.block)
        return [hash(tuple(request.tokens[start : start + self.block])) % 2**63 for start in starts]


@fault(
    "store-offers-the-last-token",
    "CALL-1",
    "store_gets_nothing_from_a_reverted_step[shape=gemma]",
    "LMCache#3322",
    WITH_TENSORS,
)
class StoreOffersTheLastToken(Storing):
    """If the store has every block of a prompt, it offers all of them, and no token is left to
    compute."""

    def offer(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        return super().offer(replace(request, tokens=[*request.tokens, 0]), num_computed_tokens)


@fault(
    "save-bound-omits-loaded-tokens",
    "STORE-1",
    "under_conditions[only_the_last_turns_are_kept,row=158]",
    "LMCache#3012",
    WITH_TENSORS,
)
class SaveBoundOmitsLoadedTokens(Storing):
    """The bound on which blocks may be saved counts only scheduled tokens, not loaded ones. After
    a hit in the store, saving lags by the length of that hit."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loaded: dict[RequestId, range] = {}

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        if data.computed_position < data.scheduled.start:
            self._loaded[data.request_id] = range(data.computed_position, data.scheduled.start)
        if group.frees_blocks or not (loaded := self._loaded.get(data.request_id)):
            return super().to_save(data, group)
        start = max(loaded.stop, data.scheduled.start - len(loaded))
        lagging = range(start, max(start, data.scheduled.stop - len(loaded)))
        return super().to_save(replace(data, scheduled=lagging), group)

    def release(self, request: str, reason: Reason) -> None:
        self._loaded.pop(request, None)
        super().release(request, reason)


@fault(
    "store-ignores-the-weights",
    "STORE-2",
    "store_serves_only_its_own_model[local=4]",
    "ds4#805",
    WITH_TENSORS,
)
class StoreIgnoresWeights(StoreKeyOmitsTheModel):
    """Keys its store by the model's structure alone, so other weights of that shape hit in it."""


@fault(
    "store-is-keyed-by-lora-id",
    "STORE-6",
    "engines_give_one_lora_id_to_two_adapters[restart=on]",
    base=WITH_TENSORS,
)
class StoreIsKeyedByLoraId(Hooked):
    """The store's keys have the number that this engine has given an adapter, and not its name."""

    def lora_name(self, lora_id: int) -> int:
        return lora_id
