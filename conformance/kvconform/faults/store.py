"""Managers whose own store keeps the wrong KV, or keeps it under the wrong name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kvconform import protocol
from kvconform.faults.bases import Rekeyed
from kvconform.faults.hooks import Hooked, Storing
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.protocol import Setup
from kvref.connectors import RequestData
from kvref.group import Group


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
        folder = setup.llm_args["kv_cache_config"].get("disk_cache_path")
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
        if self.link and self.setup.store and completes_a_block and ending.totals:
            self.link.begin_step({ending: step})
            self.link.end_step({request})
        super().release(request, reason)
