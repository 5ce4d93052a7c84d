"""Imports mini-sglang's managers from a checkout, for the adapter and the scripts."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch


def _compare_keys(x: torch.Tensor, y: torch.Tensor) -> int:
    """The length of the common prefix."""
    length = min(len(x), len(y))
    differences = (x[:length] != y[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


def _unpinned(*size: Any, pin_memory: bool = False, _empty: Any = torch.empty, **rest: Any) -> Any:
    return _empty(*size, **rest)


@cache
def load(checkout: str) -> SimpleNamespace:
    folder = Path(checkout, "python").resolve()
    if not (folder / "minisgl").is_dir():
        raise ValueError(f"{checkout} is not a checkout of mini-sglang")
    sys.path.insert(0, str(folder))
    mini = SimpleNamespace(
        core=import_module("minisgl.core"),
        cache=import_module("minisgl.scheduler.cache"),
        decode=import_module("minisgl.scheduler.decode"),
        prefill=import_module("minisgl.scheduler.prefill"),
        table=import_module("minisgl.scheduler.table"),
    )
    patch("minisgl.kernel.fast_compare_key", _compare_keys).start()
    patch("torch.empty", _unpinned).start()
    patch("torch.Tensor.pin_memory", lambda tensor: tensor).start()
    return mini


def new_managers(mini: SimpleNamespace, pages: int, size: int, rows: int) -> tuple[Any, Any]:
    """A `CacheManager` and a `TableManager`, as `Scheduler` makes them."""
    mini.core._GLOBAL_CTX = mini.core.Context(size)  # Its setter may be called only once.
    page_table = torch.zeros(rows, pages * size, dtype=torch.int32)
    cache_manager = mini.cache.CacheManager(pages, size, page_table, "radix")
    return cache_manager, mini.table.TableManager(rows, page_table)
