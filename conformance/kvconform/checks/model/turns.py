"""Which request is its conversation's active turn, and which overlaps one."""

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.driver import events
from kvconform.driver.state import Seq, State


class Turns:
    """At its lookup, a request becomes its conversation's active turn, or overlaps that turn.

    A manager that queues requests may look one up at its admission, or at any attempt to schedule
    it. The suite then cannot always tell which request came first.
    """

    def __init__(self, state: State, allowances: Allowances) -> None:
        self._is_tracking = bool(state.settings.max_turns and state.settings.reuse)
        self._decides_again = allowances.has(Allowance.TURN_AT_EACH_ATTEMPT)
        self._is_reserving = False
        self._undecided: dict[Seq, set[Seq]] = {}
        """The requests that are not looked up yet, each with those that may have come first."""
        self._told_early: set[Seq] = set()
        """The requests whose hit was reported at their admission."""
        self._may_have_lost_turn: set[Seq] = set()
        """The requests that were queued when the cache was emptied or their conversation closed."""
        self._active: dict[Seq, bool] = {}
        """The requests that may be active turns, each with whether it certainly is."""
        self.overlaps: list[Seq] = []
        """The requests that certainly overlap a turn. The manager must warn of each."""
        self.optional_warnings = 0
        """How many further warnings the manager may give, as it may have seen an overlap."""
        self.warnings_by_quirk = 0
        """How many more it may give under the quirk `turn_at_each_attempt`."""
        self.is_certain = True
        """Whether the suite has known of every request whether it was the active turn."""

    def observe(self, event: events.Admitted | events.Change) -> None:
        match event:
            case _ if not self._is_tracking:
                pass
            case events.Admitted(seq):
                self._arrive(seq)
            case events.Requeueing(seq, has_wrong_kv=False):
                self._end(seq)
                self._arrive(seq)
            case events.LookedUp(seq) if seq in self._undecided and not self._is_reserving:
                self._told_early.add(seq)
                if not (self._decides_again and self._undecided[seq]):
                    self._decide(seq)
            case events.Scheduled():
                self._is_reserving = True
            case events.Granted(seq) if seq in self._undecided:
                self._decide(seq)
            case events.Reserved():
                self._is_reserving = False
                for seq in self._undecided:
                    self._attempt(seq)
            case events.Released(seq):
                self._end(seq)
            case events.Emptied() if self._active or self._undecided:
                # A request that is restarted may no longer be the active turn.
                self._active = dict.fromkeys(self._active, False)
                self.is_certain = False
                self._may_have_lost_turn.update(self._undecided)
            case events.ConversationClosed(name):
                self._active = {s: sure for s, sure in self._active.items() if _of(s) != name}
                # A request that was looked up at its admission has lost its turn with the others.
                if waiting := [seq for seq in self._undecided if _of(seq) == name]:
                    self._may_have_lost_turn.update(waiting)
                    self.is_certain = False

    def end_prefill(self, seq: Seq) -> bool:
        """Returns whether the request may have been a turn."""
        return self._active.pop(seq, None) is not None

    def _arrive(self, seq: Seq) -> None:
        if _of(seq):
            rivals = {s for s in (*self._active, *self._undecided) if _of(s) == _of(seq)}
            self._undecided[seq] = rivals
            self.optional_warnings += bool(rivals)

    def _attempt(self, seq: Seq) -> None:
        if seq in self._told_early:
            self.warnings_by_quirk += bool(self._undecided[seq])
        else:
            self.optional_warnings += bool(self._undecided[seq])
        for other, rivals in self._undecided.items():
            if other is not seq and _of(other) == _of(seq):
                rivals.add(seq)

    def _decide(self, seq: Seq) -> None:
        if self._is_reserving:
            self._attempt(seq)
        rivals = self._undecided.pop(seq)
        # A manager may or may not take a turn of another scope for one of this conversation.
        if any(self._active.get(rival) for rival in rivals if rival.scope == seq.scope):
            self.overlaps.append(seq)
            self.optional_warnings -= 1  # The one that `_arrive` allowed is now owed.
        else:
            self._active[seq] = not rivals and seq not in self._may_have_lost_turn
            self.is_certain &= not rivals

    def _end(self, seq: Seq) -> None:
        self._active.pop(seq, None)
        self._undecided.pop(seq, None)


def _of(seq: Seq) -> str | None:
    return seq.request.conversation
