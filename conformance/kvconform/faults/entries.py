"""Stores that mix up forms of KV, trust damaged entries, or lose track of their transfers."""

from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import Rekeyed, cache_config
from kvconform.faults.hooks import Hooked, Storing, divert
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.faults.slow_store import LOADS_SLOWLY, LoadsSlowly
from kvconform.protocol import Setup
from kvref.connectors.files import DIGEST_BYTES, FileStore

_FORM = "store_is_shared_with_another_form[change={},restart={}]"


class Refiled(Storing):
    """Keeps its entries in a folder whose name leaves something out."""

    omits: ClassVar[str]
    """The key of `form` that the folder's name leaves out."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        form = {
            "model": (setup.model, setup.layers, self.block),
            "dtype": cache_config(setup).get("dtype"),
            "layout": setup.other_layout,
            "ranks": setup.ranks,
            "rank": getattr(setup, "rank", 0),
        }
        del form[self.omits]
        if setup.store:
            self.use_files(FileStore(setup.store / sha256(repr(form).encode()).hexdigest()))


@fault("store-key-omits-the-dtype", "STORE-2", _FORM.format("dtype", "on"), base=WITH_TENSORS)
class KeyOmitsTheDtype(Refiled):
    """An engine in bfloat16 loads what one in float16 has saved, as the sizes agree."""

    omits = "dtype"


@fault("store-key-omits-the-layout", "STORE-3", _FORM.format("layout", "off"), base=WITH_TENSORS)
class KeyOmitsTheLayout(Refiled):
    """Pages are saved as bytes, and loaded by an engine that has their axes in another order."""

    omits = "layout"


@fault("store-key-omits-the-ranks", "STORE-3", _FORM.format("ranks", "on"), base=WITH_TENSORS)
class KeyOmitsTheNumberOfRanks(Refiled):
    """The first of two ranks takes the entries of an engine that has one rank for its own."""

    omits = "ranks"


@fault(
    "ranks-share-one-entry",
    "STORE-3",
    "evicted_prefix_comes_back_from_the_store[ranks=2]",
    base=WITH_TENSORS,
)
class KeyOmitsTheRank(Refiled):
    """Every rank loads the share of the rank that saved first."""

    omits = "rank"


@fault(
    "store-key-omits-where-media-lie",
    "STORE-2",
    "store_keeps_evicted_caches_apart[field=media-position]",
    base=WITH_TENSORS,
)
class KeyOmitsWhereMediaLie(Rekeyed):
    """With the store attached, a prompt is known by its tokens and the digests of its media."""

    def as_keyed(self, request: protocol.Request) -> protocol.Request:
        media = [replace(item, start=0, stop=1) for item in request.media]
        return replace(request, media=media) if self.setup.store else request


class Unchecked(FileStore):
    """A store that checks neither the size nor the digest of an entry."""

    def has(self, name: str, size: int) -> bool:
        return self._path(name).exists()

    def read(self, name: str, size: int) -> bytearray | None:
        with suppress(OSError):
            return bytearray(self._path(name).read_bytes()[DIGEST_BYTES:].ljust(size, b"\0"))
        return None


@fault(
    "cut-entry-is-loaded",
    "STORE-4",
    "damaged_entry_is_never_used[damage=cut-entries,part=0,steps=-1,shape=llama]",
    base=WITH_TENSORS,
)
class CutEntryIsLoaded(Storing):
    """An entry counts if its file exists, and a short read leaves the rest of the page empty."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.store:
            self.use_files(Unchecked(setup.store / setup.model))


class Recycling:
    """A ring of buffers. A lookup finds a name's buffer, and does not hold it."""

    def __init__(self, capacity: int) -> None:
        self._names, self._contents, self._next = [""] * capacity, [b""] * capacity, 0
        self._found: dict[str, int] = {}

    def has(self, name: str, size: int) -> bool:
        if name in self._names:
            self._found[name] = self._names.index(name)
        return name in self._names

    def read(self, name: str, size: int) -> bytearray:
        return bytearray(self._contents[self._found[name]])

    def write(self, name: str, content: bytes) -> None:
        self._names[self._next], self._contents[self._next] = name, content
        self._next = (self._next + 1) % len(self._names)

    def renew(self, names: object) -> None:
        """A hit renews nothing, as buffers are reused in the order in which they were written."""


@fault(
    "entry-is-evicted-under-its-load",
    "STORE-4",
    "full_store_evicts_under_a_load[store_blocks=16,steps=0,shape=llama]",
    base=LOADS_SLOWLY,
)
class EntryIsEvictedUnderItsLoad(LoadsSlowly):
    """A full store gives the buffer that a load is about to read to another request's save."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.store_blocks:
            self.use_files(Recycling(setup.store_blocks))


_LOST = "damaged_entry_is_never_used[damage=cut-entries,part=0,steps=0,shape=gemma]"


@fault("lost-entry-counts-as-loaded", "STORE-4", _LOST, base=LOADS_SLOWLY)
class LostEntryCountsAsLoaded(LoadsSlowly):
    """A load whose entry has gone since the lookup is reported as done."""

    def report(self, request: Any, *, failed: bool) -> None:
        super().report(request, failed=False)


@fault("failed-load-never-ends", "STORE-5", _LOST, base=LOADS_SLOWLY)
class FailedLoadNeverEnds(LoadsSlowly):
    """A load that fails is reported neither as done nor as failed."""

    def report(self, request: Any, *, failed: bool) -> None:
        if not failed:
            super().report(request, failed=False)


@fault(
    "store-load-outlives-its-pages",
    "KV-1",
    "request_ends_while_its_store_loads[moment=loading,reason=aborted,shape=gemma]",
    base=LOADS_SLOWLY,
)
class LoadOutlivesItsPages(LoadsSlowly):
    """A request that ends during its load gives its pages back, and the load lands on them."""

    def cancel_load(self, request: str) -> None:
        """The load is not cancelled."""


class _NeverEvicts(FileStore):
    """A store that drops every write once it is full."""

    def __init__(self, folder: Path, most_entries: int) -> None:
        super().__init__(folder)
        self._room = most_entries

    def write(self, name: str, content: bytes) -> None:
        if self._room:
            self._room -= 1
            super().write(name, content)


@fault(
    "full-store-evicts-nothing",
    "STORE-7",
    "full_store_takes_the_newest_prompt[store_blocks=16]",
    "Mooncake#2474",
    WITH_TENSORS,
)
class FullStoreEvictsNothing(Storing):
    """Once the store has reached its limit, every write fails."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.store and setup.store_blocks:
            self.use_files(_NeverEvicts(setup.store, setup.store_blocks))


class _EvictsInTheBackground(FileStore):
    """A store that answers a write, once it is full, by evicting an entry instead."""

    def __init__(self, folder: Path, most_entries: int) -> None:
        super().__init__(folder)
        self._root = folder
        self._most_entries = most_entries

    def write(self, name: str, content: bytes) -> None:
        oldest_first = sorted(self._root.glob("??/*"), key=lambda path: path.stat().st_mtime_ns)
        if len(oldest_first) < self._most_entries:
            super().write(name, content)
        else:
            oldest_first[0].unlink()


@fault(
    "full-store-refuses-while-it-evicts",
    "STORE-7",
    "full_store_takes_the_newest_prompt[store_blocks=16]",
    "Mooncake#3331",
    WITH_TENSORS,
)
class FullStoreRefusesWhileItEvicts(Storing):
    """A write to a full store starts an eviction and fails. Nobody tries it again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.store and setup.store_blocks:
            self.use_files(_EvictsInTheBackground(setup.store, setup.store_blocks))


@fault(
    "offloader-reads-the-wrong-axis",
    "KV-1",
    "store_gives_back_every_form[form=layout]",
    "vllm#35125",
    WITH_TENSORS,
)
class OffloaderReadsTheWrongAxis(Hooked):
    """Under another layout it takes the number of heads for the block size, and loads half."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.other_layout:
            self._write_page = divert(self.backend.storage.write_page, self._write_half)

    def _write_half(self, group: int, physical: int, content: bytearray) -> None:
        half = len(content) // 2
        self._write_page(group, physical, content[:half] + self._rest(group, physical, half))

    def _rest(self, group: int, physical: int, start: int) -> bytes:
        return self.backend.storage.read_page(group, physical)[start:]


@fault(
    "bfloat16-is-not-moved-between-tiers",
    "KV-1",
    "pages_move_whole_in_every_form[form=bfloat16,host=64,disk=0]",
    base=WITH_TENSORS,
)
class Bfloat16IsNotMovedBetweenTiers(Hooked):
    """The kernel that moves pages is chosen by data type, and does nothing for bfloat16."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if cache_config(setup).get("dtype") == "bfloat16":
            divert(self.backend.storage.run, lambda copies: None)
