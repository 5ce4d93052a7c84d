"""Probes that disagree with admission, or that change something."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import common_length, held
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Scope, Setup


@fault(
    "probe-counts-whole-blocks",
    "PART-1",
    "probe_predicts_admission[block=4,policy=per_conversation,partial=on]",
)
class ProbeCountsWholeBlocks(Hooked):
    """The probe leaves out a partly matched block, which admission uses."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        return super().probe(scope, tokens, media) // self.block * self.block


@fault("probe-drops-the-last-token", "REUSE-3", "probe_counts_every_token_it_is_given[block=4]")
class ProbeDropsTheLastToken(Hooked):
    """The probe leaves out the last token, as admission does."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        return super().probe(scope, tokens[:-1], media)


@fault(
    "probe-is-memoized", "PROBE-1", "probe_predicts_admission_after_eviction[block=4,partial=on]"
)
class ProbeIsMemoized(Hooked):
    """The probe never answers less than it once did, so it misses evictions."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._answers: Counter[Hashable] = Counter()

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        key = scope, tuple(tokens), tuple(media)
        self._answers[key] = max(self._answers[key], super().probe(scope, tokens, media))
        return self._answers[key]


@fault("probe-ignores-the-salt", "SCOPE-2", "probe_sees_scope_and_media[block=4]")
class ProbeIgnoresTheSalt(Hooked):
    """The probe looks among the prefixes that have no salt."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        return super().probe(replace(scope, salt=None), tokens, media)


@fault("probe-counts-busy-blocks", "PROBE-1", "probe_knows_which_blocks_can_be_taken_over[block=4]")
class ProbeCountsBusyBlocks(Hooked):
    """The probe counts a partly matched block that another request holds, copies or none."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        matched = super().probe(scope, tokens, media)
        for live in self.live.values():
            shared = common_length(tokens, live.tokens[: live.committed])
            if shared // self.block == matched // self.block:
                matched = max(matched, shared)
        return matched


@fault("probe-renews", "PROBE-2", "probe_does_not_renew_a_prefix[block=4]")
class ProbeRenews(Hooked):
    """The probe holds its match for a moment, which moves it to the back of the queue."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[protocol.Media]) -> int:
        matched = super().probe(scope, tokens, media)
        if isinstance(self.admit(protocol.Request("probe", [*tokens, 0], scope, media)), int):
            self.end_probe()
        return matched

    def end_probe(self) -> None:
        self.release("probe", "aborted")


@fault("probe-holds-pages", "PROBE-2", "probe_holds_no_page[block=4]")
class ProbeHoldsPages(ProbeRenews):
    """The probe never lets go of its match."""

    def end_probe(self) -> None:
        self.groups[0].pool.lock(held(self.live["probe"], self.groups[0]))
        super().end_probe()


@fault(
    "probe-leaves-out-the-salt",
    "SCOPE-2",
    "probe_sees_scope_and_media[block=4]",
    "TensorRT-LLM#14435",
)
class ProbeLeavesOutTheSalt(ProbeIgnoresTheSalt):
    """A probe looks among the unsalted prefixes, whatever its salt. Admission uses the salt."""
