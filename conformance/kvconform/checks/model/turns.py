"""Which request is its conversation's active turn, and which overlaps one."""

from kvconform.checks.allowances import Allowance, Allowances
from kvconform.driver import events
from kvconform.driver.state import Seq, State


class Turns:
    """A manager decides when it looks a request up. One that tells a hit late may do so at its
    admission, or at any attempt to schedule it."""

    def __init__(self, state: State, allowances: Allowances) -> None:
        self._is_tracking = bool(state.settings.max_turns and state.settings.reuse)
        self._decides_again = allowances.has(Allowance.TURN_AT_EACH_ATTEMPT)
        self._is_reserving = False
        self._undecided: dict[Seq, set[Seq]] = {}
        """Each with the requests that may have become the turn before it."""
        self._told_early: set[Seq] = set()
        self._begun_again: set[Seq] = set()
        self._active: dict[Seq, bool] = {}
        """The turns in prefill, and whether the manager surely takes each for one."""
        self.overlaps: list[Seq] = []
        """Each is owed a warning."""
        self.optional_warnings = self.warnings_by_quirk = 0
        self.is_certain = True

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
                # A turn that begins again may cease to be one.
                self._active, self.is_certain = dict.fromkeys(self._active, False), False
                self._begun_again.update(self._undecided)
            case events.ConversationClosed(name):
                self._active = {s: sure for s, sure in self._active.items() if _of(s) != name}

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
        if any(map(self._active.get, rivals)):
            self.overlaps.append(seq)
            self.optional_warnings -= 1
        else:
            self._active[seq] = not rivals and seq not in self._begun_again
            self.is_certain &= not rivals

    def _end(self, seq: Seq) -> None:
        self._active.pop(seq, None)
        self._undecided.pop(seq, None)


def _of(seq: Seq) -> str | None:
    return seq.request.conversation
