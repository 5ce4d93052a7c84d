"""Three chats on a small cache, with a record of what the manager did in each round."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
from runner import Reply
from subjects import DEVICE, Subject

from kvref import KVCacheManager, Stats, Step
from kvref.connectors.folder import folder_config

TOLERANCE = 1e-3
BLOCK, CHUNK = 8, 11
DEVICE_PAGES, HOST_PAGES = 28, 28


class RecordingManager(KVCacheManager):
    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.steps: list[Step] = []

    def reserve(self, wanted) -> Step:
        step = super().reserve(wanted)
        self.steps.append(step)
        return step


@dataclass
class Round:
    replies: list[Reply]
    in_memory: list[int]
    """How many tokens of each prompt the device and the host had, before the round."""
    steps: list[Step] = field(repr=False)
    stats: Stats

    @property
    def reused(self) -> list[int]:
        return [reply.reused for reply in self.replies]

    def groups_copied(self, *, from_host: bool, to_host: bool) -> set[int]:
        """The groups that had such a copy. The host's blocks are numbered after the device's."""
        return {
            copy.group
            for step in self.steps
            for copy in step.copies
            for source, target in zip(copy.sources, copy.targets, strict=True)
            if (source >= DEVICE_PAGES, target >= DEVICE_PAGES) == (from_host, to_host)
        }


class Chats:
    def __init__(self, subject: Subject, folder: Path) -> None:
        self.subject, self.folder = subject, folder
        self._text = iter(subject.text)
        system = self._message(19)
        self.histories = [system, system, system]
        self.restart()

    def restart(self) -> None:
        """Go on with a new manager, which shares only the folder with the last."""
        layers = self.subject.runner.layers
        elements = sum(each.elements_per_slot * each.kind.slots_per_page(BLOCK) for each in layers)
        cache = {
            "dtype": "float32",
            "tokens_per_block": BLOCK,
            "max_tokens": DEVICE_PAGES * BLOCK,
            "host_cache_size": HOST_PAGES * elements * torch.float32.itemsize,
            "mamba_state_config": {
                "periodic_snapshot_interval": 2 * BLOCK,
                "additional_snapshot_offsets_from_end": [0],
            },
        }
        llm_args = {"kv_cache_config": cache, "kv_connector_config": folder_config(self.folder)}
        self.manager = RecordingManager(llm_args, layers, device=DEVICE, model=self.subject.name)
        for index in range(len(layers)):
            # Reading a slot that nothing has written must show in the logits.
            self.manager.storage.kv(index).fill_(torch.nan)

    def next_turn(self) -> Round:
        prompts = [
            history + self._message(length)
            for history, length in zip(self.histories, (6, 15, 10), strict=True)
        ]
        turn = self._serve(prompts, new_tokens=4)
        self.histories = [[*reply.prompt, *reply.tokens] for reply in turn.replies]
        return turn

    def fillers(self) -> Round:
        """Unrelated requests that between them need nearly every page of the device."""
        return self._serve([self._message(2 * BLOCK + 1) for _ in range(9)], new_tokens=1)

    def _message(self, length: int) -> list[int]:
        return list(islice(self._text, length))

    def _serve(self, prompts: list[list[int]], new_tokens: int) -> Round:
        manager = self.manager
        manager.steps = []
        in_memory = [manager.probe_reuse(None, prompt[:-1]) for prompt in prompts]
        replies = self.subject.runner.generate(
            manager, prompts, max_new_tokens=new_tokens, chunk=CHUNK, keep_logits=True
        )
        return Round(replies, in_memory, manager.steps, manager.take_stats())
