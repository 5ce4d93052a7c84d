"""Names the situations that events show, to tell whether the walks are well aimed."""

from collections.abc import Iterator

from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.state import Seq


def situations(model: CacheModel, event: object) -> Iterator[tuple[str, object]]:
    """Each that this event could show, and whether it does."""
    state, size = model.state, model.state.block

    def lookalikes(seq: Seq) -> list[Seq]:
        first = seq.tokens[:size]
        return [s for s in state.admitted if s.position >= size and s.tokens[:size] == first]

    match event:
        case events.Computed(seq, range(start=hit), is_first=True) if hit:
            yield "a hit inside a block", hit % size
            yield "a hit of all but the last token", hit == seq.prompt_length - 1
            yield "a hit after eviction", model.budget.may_have_evicted
            yield "a hit on a state", state.config.has_state
            yield "a hit past a window", any(r.recent < hit and not r.is_state for r in state.rules)
            yield "a hit with media", any(item.stop <= hit for item in seq.media)
            yield "four sharers", sum(other.name in state.live for other in lookalikes(seq)) >= 4
        case events.Admitted(seq):
            yield (
                "equal tokens in another scope",
                any(s.scope != seq.scope for s in lookalikes(seq)),
            )
            yield (
                "equal tokens with other media",
                any(s.media != seq.media for s in lookalikes(seq)),
            )
            yield "a prompt that ends on a boundary", seq.prompt_length % size == 0
            yield "a sixth turn", sum(s.request.conversation == "chat" for s in state.admitted) == 6
            yield (
                "a preempted request that returns",
                sum(s.name == seq.name for s in state.admitted) > 1,
            )
        case events.Denied(newcomer=seq):
            yield "a prompt that is too long", seq and seq.prompt_length > state.pool_blocks * size
        case events.Reserved(waiting):
            yield "a request that gets nothing", waiting
            yield "overlapping turns", model.overlaps
            yield "a record that frees pages", model.ledger.freed
        case events.Measured(usages):
            yield "a full pool", usages[0].in_use == state.layout.pools[0].pages
            yield "pages in a lower tier", any(u.cached for u in usages[len(state.rules) :])
        case events.Released(seq):
            yield "a release during a load", seq.name in state.connector.loads
        case events.Wrote(writer=writer, is_garbage=True):
            yield "a failed synchronous load", writer != "the connector"
