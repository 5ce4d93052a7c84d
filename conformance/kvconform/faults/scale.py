"""Managers that are right while the tree is small."""

from collections import Counter
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Setup
from kvref.request import Request

_RECURSION_LIMIT = 1000


@fault(
    "tree-is-walked-by-recursion", "CALL-1", "prompt_in_thousands_of_chunks[block=4]", "sglang#813"
)
class TreeIsWalkedByRecursion(Hooked):
    """Each commit adds a node, and the next one reaches it by recursion."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._depths: dict[int, int] = {}
        """By the hash of what has been committed."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        depth = 1 + self._depths.get(hash(bytes(request.key(request.committed))), 0)
        if depth > _RECURSION_LIMIT:
            raise RecursionError("maximum recursion depth exceeded")
        self._depths[hash(bytes(request.key(end)))] = depth
        super().commit(request, end, copy_tail=copy_tail)


@fault("turns-are-walked-by-recursion", "CALL-1", "conversation_of_a_thousand_turns[block=4]")
class TurnsAreWalkedByRecursion(Hooked):
    """Each turn of a conversation links to the one before, and the chain is walked by recursion."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._turns: Counter[str | None] = Counter()

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        if request.conversation is not None:
            self._turns[request.conversation] += 1
        if self._turns[request.conversation] > _RECURSION_LIMIT:
            raise RecursionError("maximum recursion depth exceeded")
        return super().admit(request)


@fault("children-are-capped", "REUSE-3", "thousands_of_children_and_sharers_of_one_prefix[block=4]")
class ChildrenAreCapped(Hooked):
    """A block has room for 1,024 children, and takes no more."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._children: Counter[bytes] = Counter()

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        parent = bytes(request.key(request.committed))
        if request.committed:
            self._children[parent] += 1
        if self._children[parent] <= 1024:
            super().commit(request, end, copy_tail=copy_tail)


@fault("keys-have-32-bits", "KV-1", "keys_outgrow_32_bits[block=1]")
class KeysHave32Bits(Hooked):
    """A block is known by a CRC-32 of its parent's key and its tokens. Duplicates are merged."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        live, size = self.live[request], self.block
        slots = super().slots(request, group, 0, stop)
        first_with: dict[int, int] = {}
        key = 0
        for block in range(min(live.history, stop) // size):
            key = crc32(repr((key, live.tokens[block * size : (block + 1) * size])).encode())
            twin = first_with.setdefault(key, block)
            slots[block * size :][:size] = slots[twin * size :][:size]
        return slots[start:]


@fault("page-numbers-have-16-bits", "KV-2", "pages_and_positions_outgrow_16_bits[block=1]")
class PageNumbersHave16Bits(Hooked):
    """The tables that the kernels are given keep each page's number in 16 bits."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        pages, offsets = np.divmod(super().slots(request, group, start, stop), self.block)
        return np.asarray(pages % 2**16 * self.block + offsets)
