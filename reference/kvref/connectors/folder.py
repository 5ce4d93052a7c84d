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
    """Return the `kv_connector_config` for a store in this folder, by default of unlimited size."""
    limit = "" if max_bytes is None else f"?max_bytes={max_bytes}"
    return {
        "connector_module": __name__,
        "connector_scheduler_class": FolderScheduler.__name__,
        "connector_worker_class": FolderWorker.__name__,
        "server_url": Path(folder).resolve().as_uri() + limit,
    }


class Transfer(NamedTuple):
    """One page to load or save: the name of its file, and its group's physical block."""

    request_id: RequestId
    name: str
    group: int
    physical: int


@dataclass
class Transfers:
    """The scheduler's plan for one step, which the worker gets as its metadata."""

    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)


class _Folder:
    """Opens the part of the folder that belongs to this model, data type, layout and rank."""

    def __init__(self, llm_args: LlmArgs, layout: KvCacheLayout) -> None:
        config = llm_args.kv_connector_config
        server_url = config.server_url if config else None
        url = urlparse(server_url or "")
        if url.scheme != "file" or url.netloc or not url.path:
            raise InvalidSetupError("the folder connector needs server_url: file:///some/folder")
        query = re.fullmatch(r"(?:max_bytes=(?P<max_bytes>[1-9][0-9]{0,18}))?", url.query)
        if query is None:
            raise InvalidSetupError(
                f"the folder's server_url takes ?max_bytes= and a whole number, not ?{url.query}"
            )
        if not layout.model or layout.storage is None:
            raise InvalidSetupError(
                "the folder connector needs a manager with tensors, and with a `model` that names "
                "the weights, so that two models never read each other's KV"
            )
        self.storage = layout.storage

        # The directory is named by all that decides a page's bytes, other than its block's hash.
        cache = llm_args.kv_cache_config
        layers = list(layout.layers)
        identity: tuple[object, ...] = (layout.model, cache.dtype, cache.tokens_per_block, layers)
        # The default layout on a single rank adds nothing, so that existing stores keep their name.
        layout_and_rank = (self.storage.kv_layout, layout.rank)
        if layout_and_rank != ("NHD", (0, 1)):
            identity += layout_and_rank
        # A page that is a run of smaller blocks has its bytes in another order.
        for group in layout.groups:
            if group.kernel_blocks > 1:
                identity += (group.layers, group.kernel_blocks)
        digest = sha256(repr(identity).encode()).hexdigest()
        name = f"v{FORMAT_VERSION}-{digest[:32]}"

        root = Path(unquote(url.path))
        max_bytes = query["max_bytes"]
        quota = Quota(root, int(max_bytes)) if max_bytes else None
        try:
            self.files = FileStore(root / name, quota)
        except OSError as error:
            raise InvalidSetupError(
                f"the folder connector cannot use {url.path}: {error}"
            ) from None

    def page_bytes(self, group: int) -> int:
        return self.storage.rows(group).shape[1]


def _name(block_hash: int, group: Group) -> str:
    """Return the name of the file that holds this group's page for a block."""
    return f"{block_hash:064x}.{group.index}"


class FolderScheduler(KvCacheConnectorScheduler):
    """Offers the blocks that have files, and plans to save each block that a step completes."""

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._folder = _Folder(self.llm_args, layout)
        self._groups = layout.groups
        self._block = layout.groups[0].tokens_per_block
        self._tables: dict[RequestId, Tables] = {}
        """Each request's block tables, put together from the changes that each step reports."""

    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Offer the longest prefix of whole blocks for which every group has all that it needs."""
        local_blocks = num_computed_tokens // self._block
        # The prompt's last token must be left to compute.
        most_blocks = (len(request.tokens) - 1) // self._block
        # The blocks of the local hit need no file, so they stay marked as present.
        present = np.ones((len(self._groups), most_blocks), np.bool_)
        for group in self._groups:
            for block in range(local_blocks, most_blocks):
                name = _name(request.block_hashes[block], group)
                found = self._folder.files.has(name, self._folder.page_bytes(group.index))
                present[group.index, block] = found
                if not found and block < group.permanent_blocks:
                    # No hit can pass this block, so no group need look beyond it.
                    most_blocks = block
                    break
        for end in range(most_blocks * self._block, num_computed_tokens, -self._block):
            if all(present[group.index, group.needed(end)].all() for group in self._groups):
                return end - num_computed_tokens, False
        return 0, False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Transfers:
        transfers = Transfers()
        for data in scheduler_output.new_requests + scheduler_output.cached_requests:
            tables = self._tables.setdefault(data.request_id, [[] for _ in self._groups])
            for group, table in zip(self._groups, tables, strict=True):
                first_new = data.first_new_block[group.index]
                table[first_new:] = data.new_block_ids[group.index]
                transfers.loads += self._listed(data, group, self._to_load(data, group))
                transfers.saves += self._listed(data, group, self._to_save(data, group))
        return transfers

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        self._tables.pop(request.request_id, None)
        names = (
            _name(block_hash, group)
            for block_hash in request.block_hashes
            for group in self._groups
        )
        self._folder.files.renew(names)
        return False

    def _listed(self, data: RequestData, group: Group, blocks: list[int]) -> list[Transfer]:
        """Return a transfer of the group's page for each of these blocks of the request."""
        table = self._tables[data.request_id][group.index]
        transfers = []
        for block in blocks:
            name = _name(data.block_hashes[block], group)
            transfers.append(Transfer(data.request_id, name, group.index, table[block]))
        return transfers

    def _to_load(self, data: RequestData, group: Group) -> list[int]:
        """Return the blocks that the step reads, and that the local hit does not cover in full."""
        if data.computed_position == data.scheduled.start:
            return []
        needed = group.needed(data.scheduled.start).tolist()
        local_blocks = data.computed_position // self._block
        return [block for block in needed if block >= local_blocks]

    def _to_save(self, data: RequestData, group: Group) -> list[int]:
        """Return the blocks whose last position the step writes, except those with drafts."""
        # A recurrent layer stores a state only for the step's last position.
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
            content = self._folder.files.read(name, self._folder.page_bytes(group))
            if content:
                self._folder.storage.write_page(group, physical, content)
            else:
                self._failed.add(request_id)

    def wait_for_save(self, stream: Any) -> None:
        """Write each planned page that has no file yet.

        A prefix's first blocks are written last, because a full store evicts its oldest files.
        """
        for request_id, name, group, physical in reversed(self.metadata.saves):
            if request_id not in self.computed_requests:
                continue
            if not self._folder.files.has(name, self._folder.page_bytes(group)):
                content = self._folder.storage.read_page(group, physical)
                self._folder.files.write(name, content)

    def get_failed_loads(self) -> set[RequestId]:
        failed = self._failed
        self._failed = set()
        return failed
