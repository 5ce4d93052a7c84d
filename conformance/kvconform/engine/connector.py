"""The suite's scripted connector. It knows only what the manager has told it."""

from collections.abc import Sequence

import numpy as np

from kvconform.engine.errors import Violation
from kvconform.engine.forward import Forward
from kvconform.engine.memory import Slots
from kvconform.engine.rules import Rule
from kvconform.engine.sequence import Seq
from kvconform.protocol import Request, Tables, TableUpdate


class ScriptedConnector:
    def __init__(self) -> None:
        self.offers: dict[str, int] = {}
        """By request, how many of its leading tokens the store has."""
        self.tokens_per_block: int | None = None
        self.local_hits: dict[str, int] = {}
        """By request, the local hit that came with the last question."""
        self._tables: dict[tuple[str, int], list[int]] = {}
        self._unchecked_from: dict[tuple[str, int], int] = {}

    def register_kv_caches(self, tokens_per_block: int) -> None:
        self.tokens_per_block = tokens_per_block

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        self.local_hits[request.id] = num_computed
        return max(0, self.offers.get(request.id, 0) - num_computed), False

    def update_state_after_alloc(self, request: str, tables: Tables) -> None:
        self.build_connector_meta([TableUpdate(request, g, 0, row) for g, row in enumerate(tables)])

    def build_connector_meta(self, updates: Sequence[TableUpdate]) -> None:
        for update in updates:
            key, first = (update.request, update.group), update.first_block
            table = self._tables.setdefault(key, [])
            table[first:] = [-1] * (first - len(table)) + list(update.pages)
            self._unchecked_from[key] = min(first, self._unchecked_from.get(key, first))

    def request_finished(self, request: str, tables: Tables) -> bool:
        return False

    def check_block_size(self, used: int) -> None:
        if self.tokens_per_block != used:
            raise Violation(
                "CONN-4",
                f"the manager uses blocks of {used} tokens, "
                f"while its connector is told {self.tokens_per_block}",
                expected=used,
                found=self.tokens_per_block,
            )

    def split_hit(self, seq: Seq, hit: int) -> int:
        """The local part of a request's hit. The rest must be what the connector offered."""
        if (local := self.local_hits.pop(seq.name, None)) is None:
            message = f"the connector was not asked about {seq}"
            raise Violation("CONN-2", message, request=seq, found=f"a hit of {hit}")
        offered = min(self.offers.get(seq.name, 0), len(seq.tokens) - 1)
        if offered <= local <= hit:
            return hit
        if hit != max(local, offered):
            raise Violation(
                "CONN-2",
                f"{seq} does not begin where its local hit and the connector's tokens end",
                request=f"{seq}, with a local hit of {local} and {offered} tokens in the store",
                expected=f"a first step from {max(local, offered)}",
                found=f"one from {hit}",
            )
        return local

    def load(self, forward: Forward, rules: Sequence[Rule], seq: Seq, loaded: range) -> None:
        """Write the tokens that the request will read into the pages that were named for them."""
        for group, rule in enumerate(rules):
            spans = (range(max(s.start, loaded.start), s.stop) for s in rule.reads(loaded.stop))
            accesses = [
                forward.access(seq, group, span, self._slots(forward, seq, group, span))
                for span in spans
                if span
            ]
            forward.write(group, accesses, writer="the connector")

    def check_tables(self, forward: Forward, rules: Sequence[Rule], seq: Seq, step: range) -> None:
        """Compare the blocks that the step writes, and those of which the connector has news."""
        block = self.tokens_per_block or 1
        for group, rule in enumerate(rules):
            first = self._unchecked_from.pop((seq.name, group), step.start) * block
            read = (range(max(span.start, first), span.stop) for span in rule.reads(step.start))
            for span in filter(None, (*read, rule.writes(step))):
                used = forward.access(seq, group, span)
                told = forward.access(seq, group, span, self._slots(forward, seq, group, span))
                if (differ := used.slots != told.slots).any():
                    index, width = int(differ.argmax()), forward.page_width(group)
                    raise self._wrong_table(
                        seq, group, int(used.positions[index]), f"page {used.slots[index] // width}"
                    )

    def _slots(self, forward: Forward, seq: Seq, group: int, span: range) -> Slots:
        block, width = self.tokens_per_block or 1, forward.page_width(group)
        blocks, offsets = np.divmod(np.arange(span.start, span.stop), block)
        table = np.array([*self._tables.get((seq.name, group), ()), -1])
        pages = table[np.minimum(blocks, len(table) - 1)]
        if (unknown := (pages < 0) | (pages >= forward.page_count(group))).any():
            raise self._wrong_table(seq, group, span[int(unknown.argmax())], "a page of the pool")
        return np.asarray(pages * width + offsets * width // block, np.int64)

    def _wrong_table(self, seq: Seq, group: int, position: int, expected: str) -> Violation:
        index = position // (self.tokens_per_block or 1)
        table = self._tables.get((seq.name, group), [])
        return Violation(
            "CONN-3",
            f"the connector's picture of {seq}'s table is not the manager's",
            request=seq,
            position=f"{position} (group {group}, block {index})",
            expected=expected,
            found=f"page {table[index]}" if index < len(table) else f"only {len(table)} blocks",
        )
