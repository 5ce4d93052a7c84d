"""What a backend's own store may hold, and what it must."""

import math
from collections.abc import Hashable

from kvconform.checks.model.ledger import Ledger, Page
from kvconform.driver import events
from kvconform.driver.state import State


class Stores:
    """What the managers on one store folder have saved.

    Under `shares_store`, those with the same weights and form of KV must hit each other's entries.
    """

    def __init__(self) -> None:
        self.ledgers: dict[str, dict[Hashable, Ledger]] = {}
        """What has been saved, by weights and then by the form in which a manager keeps its KV."""
        self.perhaps_damaged: set[Page] = set()
        """All that was stored when entries were damaged. A store need not save these again."""
        self.has_unseen_writers = False
        """Whether another process has written to the folder."""


class StoreModel:
    def __init__(self, state: State, stores: Stores) -> None:
        self._state, self._stores = state, stores
        config, traits = state.config, state.settings.traits
        dtype = config.setting("dtype")
        form = config.block, dtype, config.other_layout, config.ranks, config.lora_prefix
        self._forms = stores.ledgers.setdefault(state.weights, {})
        sharers: Hashable = form if traits.shares_store else self
        self.ledger = self._forms.setdefault(sharers, Ledger(state.block, state.rules))
        self.granularity = math.lcm(state.block, traits.store_granularity or 1)
        self._owes_hits = traits.store_granularity and not config.store_blocks
        self._keeps_windows = state.settings.policy or traits.retention == "every_block"
        self._unsaved: list[Page] = []

    @property
    def knows_contents(self) -> bool:
        """Whether the ledger has all that the store could serve.

        If not, as when the store may translate from another form, only the KV that a request reads
        can show that its hit was too long.
        """
        if self._stores.has_unseen_writers:
            return False
        return len(self._forms) == 1 or not self._state.settings.traits.shares_store

    def observe(
        self,
        event: events.Computed | events.Released | events.Settled | events.Emptied | events.Damaged,
    ) -> None:
        state, ledger = self._state, self.ledger
        match event:
            case events.Computed(seq):
                blocks = ledger.chain(seq.scope, seq.keys[: seq.position])
                for group, rule in enumerate(state.rules):
                    kept = blocks[-1:] if rule.is_state else blocks
                    ledger.may_hit.update(Page(block, group) for block in kept)
            case events.Released(seq, "finished") if seq.position >= seq.prompt_length:
                end = seq.prompt_length // self.granularity * self.granularity
                blocks = ledger.chain(seq.scope, seq.keys[:end])
                for group, rule in enumerate(state.rules):
                    # A window or a state is required only where the request still has it.
                    is_kept = self._keeps_windows and seq.position == end
                    if state.settings.reuse and (rule.keeps_all or is_kept):
                        read = rule.blocks_read(end, state.block)
                        self._unsaved += [Page(blocks[index], group) for index in read]
                ledger.may_hit.update(self._unsaved)
            case events.Emptied():
                ledger.must_hit.clear()
                self._unsaved.clear()
            case events.Damaged():
                for forms in self._stores.ledgers.values():
                    for other in forms.values():
                        other.must_hit.clear()
                        self._stores.perhaps_damaged |= other.may_hit
        if isinstance(event, events.Settled) or not state.tests_connector:
            if self._owes_hits:
                intact = set(self._unsaved) - self._stores.perhaps_damaged
                ledger.must_hit.update(dict.fromkeys(intact, "STORE-1"))
            self._unsaved.clear()
