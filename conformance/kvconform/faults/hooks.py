"""Where faults reach into kvref. Uses of its private names belong here or in `part_hooks`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvconform.adapters.kvref import Manager
from kvconform.protocol import Layout, Setup
from kvref.cache import Growth
from kvref.connectors import RequestData, RequestInfo, Tables
from kvref.connectors.folder import FolderScheduler, _name
from kvref.eviction import EvictionQueue
from kvref.group import Group
from kvref.keys import TOKEN_BYTES, ReuseScope, SharedScope
from kvref.manager import PlainManager
from kvref.matching import Match, Matcher
from kvref.node import Key, Node
from kvref.pages import NO_PAGE, Copy, PagePool, Pages, Tier, present
from kvref.request import Request, RequestId
from kvref.table import BlockTable

Method = TypeVar("Method", bound=Callable[..., Any])


def divert(method: Method, replacement: Method) -> Method:
    """Replace a bound method on its one instance, and return the original."""
    bound: Any = method
    setattr(bound.__self__, bound.__name__, replacement)
    return method


class _MatcherOfBrokenChains(Matcher):
    """Ends a hit before the first block that has no page, in any kind of group."""

    def _candidates(self, path: list[tuple[Node, int]], key: Key) -> Iterator[Match]:
        return (match for match in super()._candidates(path, key) if NO_PAGE not in match.table)


class Hooked(Manager):
    """The adapter's manager, with kvref's inner decisions as methods that a fault can override."""

    backend_class = PlainManager
    """`PlainManager` has no fast path, so every step passes through the methods below."""
    declares: ClassVar[dict[str, Any]] = {}
    """The traits in which the manager differs from kvref."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.block = setup.tokens_per_block
        self.groups, self.policy = self.backend.groups, self.backend.policy
        self.cached = [group for group in self.groups if group.kind.is_cached]
        self.states = [group for group in self.groups if group.kind.is_recurrent]
        self.attention = [group for group in self.groups if not group.kind.is_recurrent]
        self.windows = [group for group in self.attention if group.stale(2**30)]
        self._lifecycle = lifecycle = self.backend._lifecycle
        self.live, self.stats = lifecycle.live, lifecycle.stats
        self.conversations, self._cache = lifecycle.conversations, lifecycle.cache
        self.link, self.leaving = lifecycle.link, lifecycle.leaving
        self.event_log = self._cache.events
        self._grant = divert(lifecycle.grant, self.grant)
        self._advance = divert(lifecycle.advance, self.advance)
        self._look_up = divert(self._cache.look_up, self.look_up)
        self._allocate = divert(self._cache.allocate, self.allocate)
        self._commit = divert(self._cache.commit, self.commit)
        self._take_over = divert(self._cache._take_over, self.take_over)
        self._clear = divert(self._cache.clear, self.clear)
        self._commit_end = divert(self.policy.commit_end, self.commit_end)

    def layout(self) -> Layout:
        layout = super().layout()
        return replace(layout, traits=replace(layout.traits, **self.declares))

    def grant(self, request: Request, count: int) -> range | None:
        """Reserve up to `count` more tokens, and return their positions. None is a refusal."""
        return self._grant(request, count)

    def advance(self, request: Request, history: int) -> None:
        """After a step, commit what is due and let go of stale pages. `history` tokens have KV."""
        self._advance(request, history)

    def look_up(self, request: Request) -> int:
        """Give the request its hit, and return where its tokens branch off from the tree."""
        return self._look_up(request)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        """Give the request pages for `length` tokens, or return None if there is no room."""
        return self._allocate(request, length, loading=loading)

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        """Make the first `end` tokens reusable. With `copy_tail`, a partial block is copied."""
        self._commit(request, end, copy_tail=copy_tail)

    def take_over(self, request: Request, block: int) -> None:
        """Let the request write in place to the partly matched block of its hit."""
        self._take_over(request, block)

    def clear(self) -> None:
        self._clear()

    def commit_end(self, request: Request, *, closing: bool) -> int:
        """How many tokens to commit now, or 0. `closing` is for a release or a fork."""
        return self._commit_end(request, closing=closing)

    @property
    def reuses(self) -> bool:
        return self.backend.llm_args.kv_cache_config.enable_block_reuse

    def pages_wanted(self, request: Request, length: int, *, loading: bool) -> list[int]:
        """For each group, how many pages `allocate` would take."""
        vacancies = request.table.vacancies(length, loading=loading)
        return [sum(len(cells) for g, cells in vacancies if g is group) for group in self.groups]

    def knows_conversation(self, name: str) -> bool:
        return any(name == other for _, other in self.conversations._open)

    def is_loading(self, request: RequestId) -> bool:
        return self.link is not None and request in self.link.loading

    def is_saving(self, request: RequestId) -> bool:
        return self.link is not None and request in self.link.saving

    def stop_waiting_for_transfers(self, request: RequestId) -> None:
        """Give back the pages of a request that has ended with a load or a save under way."""
        self._cache.release(self.leaving.pop(request))

    def look_up_again(self, request: Request) -> None:
        request.table.truncate(0)
        self._lifecycle._look_up(request)

    def indexed_path(self, request: Request, length: int) -> list[tuple[Node, int]]:
        """The nodes that the first `length` tokens lead through, and the blocks matched in each."""
        return self._cache._tree.path(request.root, request.key(length))

    def indexed(self, request: Request, length: int) -> Pages:
        """By cached group, what the index has for the whole blocks of the first `length` tokens."""
        runs = [node.pages[:, :matched] for node, matched in self.indexed_path(request, length)]
        return np.concatenate([np.empty((len(self.cached), 0), np.int64), *runs], axis=1)

    def known_length(self, request: Request, length: int) -> int:
        """How many of its first `length` tokens the index knows, even without their pages."""
        key = request.key(length)
        ends = Matcher(self.cached)._candidates(self.indexed_path(request, length), key)
        return next((match.length for match in ends), 0)

    def committed_pages(self, request: Request) -> Pages:
        """By group, what the index has for the tokens that the request has committed."""
        return self._cache._stored(request).table

    def committed_length(self, request: Request) -> int:
        """How many of the tokens that the request has committed the index has."""
        return self._cache._stored(request).length

    def has_lost_its_commits(self, request: Request) -> bool:
        return self.committed_length(request) < request.committed

    def unindex(self, group: Group, pages: Pages) -> None:
        if len(cached := pages[group.pool.cached[pages]]):
            self._cache._tree.remove(group, cached)

    def leaf_of(self, group: Group, page: int) -> Pages:
        """All the group's pages in the tree node that has this page."""
        (node,) = self._cache._tree._placement.first_blocks(group, np.array([page]))
        return present(node.pages[group.index])

    def places(self, group: Group, pages: Pages) -> list[tuple[Node, int]]:
        """For each cached page, its node and its block counted from the root."""
        runs = self._cache._tree._placement._runs(group, pages)
        return [(node, block) for node, blocks in runs for block in blocks.tolist()]

    def plan_copy(self, group: Group, source: Pages, target: Pages) -> None:
        """Have the next step copy these pages."""
        physical = group.pool.physical
        self.backend._copies.append(Copy(group.index, physical[source], physical[target]))

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave whatever is counted inside the `with` block out of `take_stats`."""
        before = self.stats._iteration.copy()
        yield
        self.stats._iteration = before

    def drop_idle_pages(self) -> None:
        for group in self.groups:
            self.unindex(group, np.flatnonzero(group.pool.locks == 0))

    def stop_matching_inside_blocks(self) -> None:
        self._cache._matcher = self._cache._matcher._replace(partial=False)

    def keep_blocks_after_an_evicted_one(self) -> None:
        """Have an eviction leave a prefix's later blocks cached, where no lookup can reach them."""
        self._cache._matcher = _MatcherOfBrokenChains(*self._cache._matcher)
        for group in self.cached:
            group.pool.on_evict = partial(self._cache._tree._placement.leave_holes, group)

    def start_from(self, request: Request, length: int, table: Pages) -> None:
        """Replace the request's hit by one of this length, on these pages."""
        request.table.truncate(0)
        hit = Match(length, table)
        request.table = BlockTable(self.groups, hit, request.priority, request.retention)
        request.committed = request.history = request.reserved = length
        request.borrowed = None

    def drop_hit(self, request: Request) -> None:
        self.start_from(request, 0, request.table.up_to(0))


def queued(queue: EvictionQueue) -> Pages:
    """The pages that are in the queue, in the order of their ids."""
    return np.flatnonzero(queue._stamps)


def places_in_line(queue: EvictionQueue) -> NDArray[np.int64]:
    """For each page, the stamp with which it was queued, or 0 if it is not queued."""
    return queue._stamps.copy()


def put_back(queue: EvictionQueue, pages: Pages, places: NDArray[np.int64]) -> None:
    """Undo the removal of these pages, given the `places_in_line` from before it."""
    queue._stamps[pages] = places[pages]
    queue.length += len(pages)


def in_scope(request: Request, scope: ReuseScope) -> Request:
    """A copy of the request, whose blocks have the hashes of another scope."""
    return replace(request, scope=scope, shared_scope=SharedScope(*scope), _hashes=[])


class Unscoped(Hooked):
    """Requests with one conversation id are in one conversation, whatever their scopes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        divert(self.conversations._key, lambda scope, name: (ReuseScope(), name))


class Tiered(Hooked):
    """Can override how a tier makes room."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for pool in (group.pool for group in self.groups if group.pool.device.below):
            divert(pool._make_room, partial(self.make_room, pool))

    def make_room(self, pool: PagePool, tier: Tier, count: int) -> None:
        PagePool._make_room(pool, tier, count)


class Storing(Hooked):
    """Can override what kvref's folder connector offers, which blocks it saves, and their names."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.link and isinstance(scheduler := self.link._scheduler, FolderScheduler):
            self.folder_scheduler = scheduler
            self._offer = divert(scheduler.get_num_new_matched_tokens, self.offer)
            self._to_save = divert(scheduler._to_save, self.to_save)
            self._block_names = divert(self.link._hashes, self.block_names)

    def offer(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        return self._offer(request, num_computed_tokens)

    def block_names(self, request: Request, length: int) -> list[int]:
        return self._block_names(request, length)

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        return self._to_save(data, group)

    def use_files(self, files: Any) -> None:
        """Have the connector's scheduler and worker use `files` in place of their `FileStore`."""
        worker: Any = self.link and self.link.worker
        self.folder_scheduler._folder.files = worker._folder.files = files

    def read_entry(self, name: str, group: int) -> bytearray | None:
        folder = self.folder_scheduler._folder
        return folder.files.read(name, folder.page_bytes(group))

    def load(self, request: RequestInfo, span: range, tables: Tables) -> bool:
        """Read these tokens from the folder into their pages. False if an entry is not there."""
        folder = self.folder_scheduler._folder
        for group in self.groups:
            for block in (b for b in group.needed(span.stop) if b >= span.start // self.block):
                name = _name(request.block_hashes[block], group)
                if not (content := self.read_entry(name, group.index)):
                    return False
                folder.storage.write_page(group.index, tables[group.index][block], content)
        return True


class _UpstreamMatcher(Matcher):
    """For a partial match, tries only the most alike child, and none if there are 32 or more."""

    def _partial_blocks(self, node: Node, matched: int, key: Key) -> Iterator[tuple[int, Pages]]:
        children, size = node.children, self.groups[0].tokens_per_block * TOKEN_BYTES
        if matched == node.blocks and len(children) >= 32:
            return Matcher(self.groups, partial=False)._partial_blocks(node, matched, key)
        wanted = bytes(key[(node.start + matched) * size :][:size])
        whole = len(wanted) == size and matched == node.blocks and node.child_starting_with(wanted)
        if whole and not self.partial and any(group.frees_blocks for group in self.groups):
            # A match of whole blocks is cut back to what a window or a state covers.
            tails = [c for c in children if len(c.key) < size and wanted.startswith(c.key)]
            return ((len(c.key) // TOKEN_BYTES, c.pages[:, 0]) for c in reversed(tails))
        if self.partial and (best := next(node.children_like(wanted), None)):
            # Upstream's block has inherited the pages of the siblings that are its prefixes.
            node.children = [c for c in children if best[1].first_block.startswith(c.first_block)]
        found = list(super()._partial_blocks(node, matched, key))
        node.children = children
        return iter(found)


class Upstreamed(Hooked):
    """Has TensorRT-LLM's choices in place of kvref's in matching, keeping and evicting."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        cache = self._cache
        cache._matcher = _UpstreamMatcher(*cache._matcher)
        # A prompt that is too long for the pool fails only when it asks for pages.
        divert(cache.check_fits, lambda request: None)
        # A partly matched block is copied, and never taken over.
        divert(cache._holds_alone, lambda request, block: False)
        # A block has one snapshot, the latest.
        divert(cache._tree._serves_prefixes, lambda pages: NO_PAGE not in pages)
        for group in self.groups:
            # A minimum snapshot keeps no window for an identical prompt, which resumes earlier.
            object.__setattr__(group.kind, "earliest_resume", lambda end: end)
            # A record neither renews its pages nor has them evicted last.
            divert(group.pool.retain, partial(self._count_record, group.pool))
            for tier in group.pool.tiers:
                divert(tier.idle.push, partial(self._push_by_priority, tier.idle))

    @staticmethod
    def _count_record(pool: PagePool, pages: Pages) -> None:
        pool.retained[pages] += 1

    @staticmethod
    def _push_by_priority(queue: EvictionQueue, pages: Pages, ranks: NDArray[np.uint8]) -> None:
        # kvref has two ranks for each priority, the higher for pages that a record lists.
        EvictionQueue.push(queue, pages, ranks // 2)
