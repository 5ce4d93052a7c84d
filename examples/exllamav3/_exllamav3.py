"""Imports exllamav3's generator from a checkout, with stand-ins for its kernels and its model."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch

UNLIMITED = 10**9
_PAGE_BYTES = 4096


KV, STATES, HOST_KV, CHECKPOINTS = "kv", "states", "host kv", "checkpoints"
"""The kinds of memory that exllamav3 has."""


class Move(NamedTuple):
    """A copy of a page's first `tokens` slots, or of one state. With no source it writes zeros."""

    source: int | None
    target: int
    tokens: int
    source_memory: str = KV
    target_memory: str = KV


class Model:
    """Records the passes and the moves of memory that the generator asks for.

    It says that it is tensor-parallel, because the generator then asks for each move by a call.
    """

    loaded_tp, output_device = True, "cpu"
    config = SimpleNamespace(vocab_size=1, infer_params=SimpleNamespace())

    def __init__(self, pages: int, page_size: int, *, is_recurrent: bool) -> None:
        self.caps = {"recurrent_states": is_recurrent}
        self.free_states, self.free_checkpoints = list(range(pages)), list(range(pages))
        self.passes: list[range] = []
        self.moves: list[Move] = []
        self._scratch_page, self._page_size = pages, page_size

    def prefill(self, input_ids: Any, params: dict[str, Any]) -> None:
        start = int(params["cache_seqlens"][0])
        self.passes.append(range(start, start + input_ids.shape[-1]))
        for state in params["recurrent_states"] or ():
            state.position += input_ids.shape[-1]

    def tp_dispatch_all(self, function: Any, arguments: tuple[Any, ...]) -> None:
        if function.__name__ == "mp_cache_recurrent_del":
            self.free_checkpoints.append(arguments[1])

    def tp_rotate_cache_pages(self, cache_id: int, order: Any) -> None:
        """Defragmentation. `order` has pairs of a target and a source, and -1 is a scratch page."""
        pages = [self._scratch_page if page < 0 else page for page in order.tolist()]
        for target, source in zip(pages[::2], pages[1::2], strict=True):
            self.moves.append(Move(source, target, self._page_size))

    def tp_cpu_cache_init(self, cache_ids: object, slots: object = None) -> int:
        return _PAGE_BYTES

    def tp_cpu_cache_store(self, cache_ids: object, slot: int, page: int) -> None:
        self.moves.append(Move(page, slot, self._page_size, KV, HOST_KV))

    def tp_cpu_cache_fetch(self, cache_ids: object, slot: int, page: int) -> None:
        self.moves.append(Move(slot, page, self._page_size, HOST_KV, KV))


class _State:
    """A job's recurrent state, from zeros or from a checkpoint."""

    checkpoint_size, last_history = 1, 0

    def __init__(self, model: Model, position: int, checkpoint: int | None) -> None:
        self.model, self.position, self.slot = model, position, model.free_states.pop()
        model.moves.append(Move(checkpoint, self.slot, 1, CHECKPOINTS, STATES))

    def stash(self) -> dict[str, int]:
        checkpoint = self.model.free_checkpoints.pop()
        self.model.moves.append(Move(self.slot, checkpoint, 1, STATES, CHECKPOINTS))
        return {"tp_handle": checkpoint}

    def free(self) -> None:
        self.model.free_states.append(self.slot)


class _Cache:
    initialized, max_history = True, 0

    def __init__(self, model: Model, tokens: int) -> None:
        self.model, self.max_num_tokens = model, tokens
        self.num_slots = len(model.free_states)

    def reset_states(self) -> None:
        """The generator calls this once, before any state is in use."""

    def get_new_state(self) -> _State:
        return _State(self.model, 0, None)

    def new_from_stashed(self, stashed: dict[str, int], position: int) -> _State:
        return _State(self.model, position, stashed["tp_handle"])

    def copy_page(self, target_cache: object, source: int, target: int, tokens: int) -> None:
        self.model.moves.append(Move(source, target, tokens))


class _Pieces:
    """The text of every token."""

    def __getitem__(self, token: int) -> str:
        return "x"


def _count_match_tensor(left: Any, right: Any, most: int) -> int:
    """Stands in for the C++ function that counts the leading tokens that two rows share."""
    count = min(most, left.shape[1], right.shape[1])
    differing = (left[0, :count] != right[0, :count]).nonzero()
    return int(differing[0]) if len(differing) else count


@cache
def load(checkout: str) -> Any:
    if not Path(checkout, "exllamav3", "generator", "pagetable.py").is_file():
        raise ValueError(f"{checkout} is not a checkout of exllamav3")
    extension = MagicMock(count_match_tensor=_count_match_tensor)
    extension.exl3_moe_cpu_core_order.return_value = ([], 1)
    sys.modules["exllamav3.ext"] = MagicMock(exllamav3_ext=extension)
    sys.path.insert(0, checkout)
    package: Any = import_module("exllamav3")
    # Giving memory back to the system after each request takes most of a run's time.
    package.generator.generator.malloc_trim = lambda: None
    return package


def use_page_size(package: Any, size: int) -> None:
    """Replace `PAGE_SIZE`, which is a constant of 256 in each of these modules."""
    for module in ("generator", "job", "pagetable"):
        getattr(package.generator, module).PAGE_SIZE = size


def new_generator(
    package: Any, pages: int, page_size: int, host_pages: int = 0, *, is_recurrent: bool = False
) -> Any:
    """A recurrent model has a state and a checkpoint for each page, and stashes at every page."""
    use_page_size(package, page_size)
    model = Model(pages, page_size, is_recurrent=is_recurrent)
    return package.Generator(
        model,
        _Cache(model, pages * page_size),
        SimpleNamespace(get_id_to_piece_list=lambda special: _Pieces()),
        max_batch_size=UNLIMITED,
        max_chunk_size=pages * page_size,
        pipelined_prefill=False,
        cpu_cache_size=host_pages * _PAGE_BYTES,
        recurrent_cache_size=pages,
        recurrent_checkpoint_interval=page_size,
        recurrent_checkpoint_interval_pp=page_size,
    )


def new_job(package: Any, prompt: list[int], **options: Any) -> Any:
    return package.Job(torch.tensor([prompt]), **options)


def begin_decode(job: Any) -> None:
    """What `Generator.iterate_gen` does for a job before its forward pass."""
    job.get_input_ids_list(add_to_cache=True)
    job.time_first_token = job.time_first_token or job.time_first_prefill


def sample(job: Any, token: int) -> bool:
    """Do what `iterate_gen` does after the pass. Return whether the job must be queued again."""
    if job.recurrent_state:
        job.recurrent_state.target.position += 1
    _, _, is_requeued = job.receive_sample(None, torch.tensor([[token]]), None, None, None, [])
    return bool(is_requeued)
