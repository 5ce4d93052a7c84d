"""vLLM's statistics and KV events, in the protocol's terms."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored

from kvconform import protocol

COUNTERS = ("queried_tokens", "hit_tokens", "new_hit_tokens")


class Counts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, outputs: Mapping[int, Any]) -> None:
        for output in outputs.values():
            if output.scheduler_stats:
                stats = output.scheduler_stats.prefix_cache_stats
                self._counts.update(
                    queried_tokens=stats.queries + stats.preempted_queries,
                    hit_tokens=stats.hits + stats.preempted_hits,
                    new_hit_tokens=stats.hits,
                )

    def take(self) -> protocol.Stats:
        counts, self._counts = self._counts, Counter()
        return protocol.Stats(**counts)


class Events:
    """Collects KV events, in place of the scheduler's publisher."""

    def __init__(self) -> None:
        self._published: list[Any] = []
        self._lengths: dict[str, int] = {}
        """The length of each media item. Events give only its identifier and its start."""
        self._ends: dict[Any, int] = {None: 0}
        """By hash, where each block ends. Events count positions from the start of a block."""

    def learn(self, request: protocol.Request) -> None:
        self._lengths |= {item.digest.hex(): item.stop - item.start for item in request.media}

    def publish(self, batch: Any) -> None:
        self._published += batch.events

    def shutdown(self) -> None:
        """Unlike a real publisher, this has no thread to stop."""

    def take(self, unpublished: list[Any]) -> list[protocol.Stored | protocol.Removed]:
        events, self._published = self._published + unpublished, []
        return [translated for event in events for translated in self._translate(event)]

    def _translate(self, event: Any) -> Iterator[protocol.Stored | protocol.Removed]:
        if isinstance(event, BlockStored):
            yield self._stored(event)
        elif isinstance(event, BlockRemoved):
            yield protocol.Removed(event.group_idx, event.block_hashes)
        else:
            yield protocol.Removed(0, (), everything=True)

    def _stored(self, event: Any) -> protocol.Stored:
        start, salt, media = self._ends.get(event.parent_block_hash, 0), None, {}
        for block_hash, keys in zip(event.block_hashes, event.extra_keys or (), strict=True):
            for key in (keys or ())[1 if event.lora_name else 0 :]:  # A LoRA's name comes first.
                if isinstance(key, tuple):
                    first = start + key[1]
                    stop = first + self._lengths[key[0]]
                    media[first] = protocol.Media(first, stop, bytes.fromhex(key[0]))
                else:
                    salt = key
            start = self._ends[block_hash] = start + event.block_size
        scope = protocol.Scope(event.lora_id and event.lora_id - 1, salt)
        run = event.parent_block_hash, event.block_hashes, event.token_ids
        return protocol.Stored(event.group_idx, *run, scope, list(media.values()))
