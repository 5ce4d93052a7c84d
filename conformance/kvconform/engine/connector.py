"""The suite's scripted connector: the hooks, and all that the manager has said through them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvconform.protocol import Finished, Request, Tables, TableUpdate


@dataclass
class Picture:
    """A request's tables, as far as the connector knows."""

    rows: dict[int, list[int]] = field(default_factory=dict)
    news_from: dict[int, int] = field(default_factory=dict)
    """By group, the first block that has changed since the picture was last checked."""

    def update(self, group: int, first: int, pages: Sequence[int]) -> None:
        row = self.rows.setdefault(group, [])
        row[first:] = [-1] * (first - len(row)) + list(pages)
        self.news_from[group] = min(first, self.news_from.get(group, first))

    @classmethod
    def of(cls, tables: Tables) -> "Picture":
        picture = cls()
        for group, row in enumerate(tables):
            picture.update(group, 0, row)
        return picture


class ScriptedConnector:
    def __init__(self) -> None:
        # The script, by request id.
        self.offers: dict[str, int] = {}
        """How many of its leading tokens the store has."""
        self.delayed: set[str] = set()
        """Its load is asynchronous."""
        self.failing: set[str] = set()
        """Its synchronous load fails."""
        self.saving: set[str] = set()
        """It is saved when it ends."""

        # What the manager has said.
        self.tokens_per_block: int | None = None
        self.questions: dict[str, tuple[Request, int]] = {}
        """The last question about each request, with its local hit."""
        self.pictures: dict[str, Picture] = {}
        self.loads: dict[str, range] = {}
        """The asynchronous loads that are under way."""
        self.saves: dict[str, Picture] = {}

        # What it has yet to hear.
        self.saved: set[str] = set()
        self.loaded: set[str] = set()
        self.failed: dict[str, list[int]] = {}

    def offered(self, request: Request, local: int) -> range:
        return range(local, min(self.offers.get(request.id, 0), len(request.tokens) - 1))

    def register_kv_caches(self, tokens_per_block: int) -> None:
        self.tokens_per_block = tokens_per_block

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        self.questions[request.id] = request, num_computed
        count = len(self.offered(request, num_computed))
        return count, count > 0 and request.id in self.delayed

    def update_state_after_alloc(self, request: str, tables: Tables) -> None:
        self.pictures[request] = Picture.of(tables)
        if request in self.delayed and request in self.questions:
            self.delayed.remove(request)
            if span := self.offered(*self.questions[request]):
                self.loads[request] = span

    def build_connector_meta(self, updates: Sequence[TableUpdate]) -> None:
        for update in updates:
            picture = self.pictures.setdefault(update.request, Picture())
            picture.update(update.group, update.first_block, update.pages)

    def request_finished(self, request: str, tables: Tables) -> bool:
        if request in self.saving:
            self.saving.remove(request)
            self.saves[request] = Picture.of(tables)
        return request in self.saves

    def get_finished(self) -> Finished:
        finished = Finished(self.saved, self.loaded, self.failed)
        self.saved, self.loaded, self.failed = set(), set(), {}
        return finished

    def is_busy_with(self, request: str) -> bool:
        """Whether a transfer is under way, as far as the manager can know."""
        stages = self.loads, self.saves, self.saved, self.loaded, self.failed
        return any(request in stage for stage in stages)
