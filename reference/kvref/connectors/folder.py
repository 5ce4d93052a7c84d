"""A connector that keeps each whole block in a file, in a folder that processes can share.

kv_connector_config:
  connector_module: kvref.connectors.folder
  connector_scheduler_class: FolderScheduler
  connector_worker_class: FolderWorker
  server_url: file:///var/cache/kv?max_bytes=100000000000
"""

import re
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

import numpy as np

from kvref.config import LlmArgs
from kvref.connectors.files import FileStore
from kvref.connectors.hooks import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    RequestData,
    RequestInfo,
    SchedulerOutput,
    Tables,
)
from kvref.connectors.quota import Quota
from kvref.errors import InvalidSetupError
from kvref.group import Group
from kvref.request import RequestId

__all__ = ["FolderScheduler", "FolderWorker", "folder_config"]

FORMAT_VERSION = 1


def folder_config(folder: Path | str, max_bytes: int | None = None) -> dict[str, str]:
    """The `kv_connector_config` for a store in this folder, by default of any size."""
    limit = "" if max_bytes is None else f"?max_bytes={max_bytes}"
    return {
        "connector_module": __name__,
        "connector_scheduler_class": FolderScheduler.__name__,
        "connector_worker_class": FolderWorker.__name__,
        "server_url": Path(folder).resolve().as_uri() + limit,
    }


class Transfer(NamedTuple):
    request_id: RequestId
    name: str
    group: int
    physical: int


@dataclass
class Transfers:
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)


class _Folder:
    """Opens the part of the folder that belongs to this model, data type, layout and rank."""

    def __init__(self, llm_args: LlmArgs, layout: KvCacheLayout) -> None:
        config, cache = llm_args.kv_connector_config, llm_args.kv_cache_config
        url = urlparse(config.server_url or "" if config else "")
        if url.scheme != "file" or url.netloc or not url.path:
            raise InvalidSetupError("the folder connector needs server_url: file:///some/folder")
        if not (limit := re.fullmatch(r"(?:max_bytes=([1-9][0-9]{0,18}))?", url.query)):
            raise InvalidSetupError(
                f"the folder's server_url takes ?max_bytes= and a whole number, not ?{url.query}"
            )
        if not layout.model or layout.storage is None:
            raise InvalidSetupError(
                "the folder connector needs a manager with tensors, and with a `model` that names "
                "the weights, so that two models never read each other's KV"
            )
        self.storage = layout.storage
        block, layers = cache.tokens_per_block, list(layout.layers)
        identity: tuple[object, ...] = (layout.model, cache.dtype, block, layers)
        # The usual form is left out, as it is in the names of existing stores.
        form = (self.storage.kv_layout, layout.rank)
        identity += form if form != ("NHD", (0, 1)) else ()
        name = f"v{FORMAT_VERSION}-{sha256(repr(identity).encode()).hexdigest()[:32]}"
        root = Path(unquote(url.path))
        try:
            self.files = FileStore(root / name, Quota(root, int(limit[1])) if limit[1] else None)
        except OSError as error:
            raise InvalidSetupError(
                f"the folder connector cannot use {url.path}: {error}"
            ) from None

    def page_bytes(self, group: int) -> int:
        return self.storage.rows(group).shape[1]


def _name(block_hash: int, group: Group) -> str:
    return f"{block_hash:064x}.{group.index}"


class FolderScheduler(KvCacheConnectorScheduler):
    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._folder = _Folder(self.llm_args, layout)
        self._groups = layout.groups
        self._block = layout.groups[0].tokens_per_block
        self._tables: dict[RequestId, Tables] = {}

    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """The longest prefix at which every group has all that it needs, as in the manager."""
        local, blocks = num_computed_tokens // self._block, (len(request.tokens) - 1) // self._block
        present = np.ones((len(self._groups), blocks), np.bool_)
        for group in self._groups:
            for block in range(local, blocks):
                name = _name(request.block_hashes[block], group)
                found = self._folder.files.has(name, self._folder.page_bytes(group.index))
                present[group.index, block] = found
                if not found and block < group.permanent_blocks:
                    blocks = block
                    break
        for end in range(blocks * self._block, num_computed_tokens, -self._block):
            if all(present[group.index, group.needed(end)].all() for group in self._groups):
                return end - num_computed_tokens, False
        return 0, False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Transfers:
        transfers = Transfers()
        for data in scheduler_output.new_requests + scheduler_output.cached_requests:
            tables = self._tables.setdefault(data.request_id, [[] for _ in self._groups])
            for group, table in zip(self._groups, tables, strict=True):
                table[data.first_new_block[group.index] :] = data.new_block_ids[group.index]
                transfers.loads += self._listed(data, group, self._to_load(data, group))
                transfers.saves += self._listed(data, group, self._to_save(data, group))
        return transfers

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        self._tables.pop(request.request_id, None)
        self._folder.files.renew(_name(h, g) for h in request.block_hashes for g in self._groups)
        return False

    def _listed(self, data: RequestData, group: Group, blocks: list[int]) -> list[Transfer]:
        table, hashes = self._tables[data.request_id][group.index], data.block_hashes
        return [
            Transfer(data.request_id, _name(hashes[b], group), group.index, table[b])
            for b in blocks
        ]

    def _to_load(self, data: RequestData, group: Group) -> list[int]:
        if data.computed_position == data.scheduled.start:
            return []
        needed = group.needed(data.scheduled.start).tolist()
        return [block for block in needed if block >= data.computed_position // self._block]

    def _to_save(self, data: RequestData, group: Group) -> list[int]:
        """The blocks whose last position the step writes."""
        written = data.scheduled[-1:] if group.kind.is_recurrent else data.scheduled
        stop = min(written.stop // self._block, len(data.block_hashes))
        return list(range(written.start // self._block, stop))


class FolderWorker(KvCacheConnectorWorker):
    """Loads before a step and saves after it, blocking the host for both."""

    metadata: Transfers

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._folder = _Folder(self.llm_args, layout)
        self._failed: set[RequestId] = set()

    def start_load_kv(self, stream: Any) -> None:
        for request_id, name, group, physical in self.metadata.loads:
            if content := self._folder.files.read(name, self._folder.page_bytes(group)):
                self._folder.storage.write_page(group, physical, content)
            else:
                self._failed.add(request_id)

    def wait_for_save(self, stream: Any) -> None:
        """Heads are written last, as a full store evicts its oldest entries."""
        for request_id, name, group, physical in reversed(self.metadata.saves):
            if request_id in self.computed_requests and not self._folder.files.has(
                name, self._folder.page_bytes(group)
            ):
                self._folder.files.write(name, self._folder.storage.read_page(group, physical))

    def get_failed_loads(self) -> set[RequestId]:
        failed, self._failed = self._failed, set()
        return failed
