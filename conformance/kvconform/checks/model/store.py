"""What a backend's own store may hold, and what it must, for the managers of one model."""

from kvconform.checks.model.ledger import Ledger, Page
from kvconform.driver import events
from kvconform.driver.state import State


class StoreModel:
    def __init__(self, state: State, ledger: Ledger) -> None:
        self._state, self._ledger = state, ledger

    def observe(self, event: events.Computed | events.Released | events.Emptied) -> None:
        ledger, size = self._ledger, self._state.block
        match event:
            case events.Computed(seq):
                blocks = ledger.chain(seq.scope, seq.keys[: seq.position])
                for group, rule in enumerate(self._state.rules):
                    kept = blocks[-1:] if rule.is_state else blocks
                    ledger.may_hit.update(Page(block, group) for block in kept)
            case events.Released(seq, "finished") if seq.position >= seq.prompt_length:
                end = seq.prompt_length // size * size
                blocks = ledger.chain(seq.scope, seq.keys[:end])
                for group, rule in enumerate(self._state.rules):
                    # A window or a state is required only where the request still has it.
                    if self._state.settings.reuse and (rule.keeps_all or seq.position == end):
                        pages = [Page(blocks[i], group) for i in rule.blocks_read(end, size)]
                        ledger.may_hit.update(pages)
                        ledger.must_hit.update(dict.fromkeys(pages, "STORE-1"))
            case events.Emptied():
                ledger.must_hit.clear()
