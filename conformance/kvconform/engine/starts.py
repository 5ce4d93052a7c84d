"""Judges where each request begins: its hit, against the model and against the last probe."""

from collections.abc import Collection

from kvconform.engine.errors import Violation
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.model.conversations import ConversationModel
from kvconform.engine.model.hits import Lookup
from kvconform.engine.sequence import Prompt, Seq


class Starts:
    def __init__(self, model: CacheModel, conversations: ConversationModel) -> None:
        self._model, self._conversations = model, conversations
        self.admitted: list[Seq] = []
        self._last_probe: tuple[Prompt, int] | None = None
        """Until anything happens that could change its answer."""

    def probed(self, prompt: Prompt, matched: int) -> None:
        lookup = Lookup(self._model, self._conversations, "a probe", prompt)
        lookup.check_allowed(matched, self.admitted)
        lookup.check_owed(matched)
        self._last_probe = prompt, matched

    def forget_probe(self) -> None:
        self._last_probe = None

    def begin(self, seq: Seq, hit: int, rivals: Collection[Seq] = (), *, owed: bool = True) -> None:
        """`rivals` may have evicted pages just before the manager looked this request up."""
        self._check_leaves_a_token(seq, hit)
        prompt, probe = Prompt(seq.tokens[:-1], seq.scope, seq.media), self._last_probe
        if owed and not rivals and probe and probe[0] == prompt and probe[1] != hit:
            raise Violation(
                "PROBE-1",
                f"{seq}'s hit is not what a probe said just before",
                request=seq,
                expected=f"a hit of {probe[1]}",
                found=f"a hit of {hit}",
            )
        lookup = Lookup(self._model, self._conversations, seq.name, prompt)
        lookup.check_allowed(hit, self.admitted)
        if owed and (not rivals or self._model.budget.is_ample_for([seq, *rivals])):
            lookup.check_owed(hit)
        self.forget_probe()
        seq.start_at(hit)
        self._model.started(seq, hit)

    def begin_anywhere(self, seq: Seq, start: int) -> None:
        """After a failed load, or with a store that the suite cannot see, only contents count."""
        self._check_leaves_a_token(seq, start)
        seq.local_hit = start
        self._model.started(seq, 0)
        self.skip_to(seq, start)

    def skip_to(self, seq: Seq, start: int) -> None:
        """The tokens before `start` come from outside."""
        self._model.loading(range(seq.position, start))
        if start > seq.position:
            self._model.allow(seq, range(start))
        seq.hit = seq.position = seq.reserved = start

    @staticmethod
    def _check_leaves_a_token(seq: Seq, hit: int) -> None:
        if hit >= len(seq.tokens):
            raise Violation(
                "REUSE-2",
                f"{seq} is left with nothing to compute",
                request=seq,
                expected=f"a hit of at most {len(seq.tokens) - 1}",
                found=f"a hit of {hit}",
            )
