"""Copies of a manager that do not agree."""

from collections.abc import Mapping

from kvconform import protocol
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvref.connectors.link import Ends


@fault("batch-in-the-order-of-a-set", "REPLICA-1", "replicas_agree")
class BatchInTheOrderOfASet(Hooked):
    """Requests are served in the order of their ids' hashes, which differs between processes."""

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        return super().reserve({name: wanted[name] for name in set(wanted)})


@fault(
    "rank-goes-by-its-own-transfers",
    "REPLICA-2",
    "load_ends_on_one_rank_first[shape=llama,ahead_on=0,then=runs]",
)
class RankGoesByItsOwnTransfers(Hooked):
    """A rank acts on the end of its own share of a transfer, and does not ask the others."""

    def allgather(self, own: Ends) -> list[Ends]:
        return super().allgather(own)[:1]


@fault(
    "first-rank-to-save-frees-the-pages",
    "REPLICA-2",
    "save_ends_on_one_rank_first[shape=llama,ahead_on=1]",
)
class FirstRankToSaveFreesThePages(Hooked):
    """The ranks take the union of their finished saves, and not the intersection."""

    def allgather(self, own: Ends) -> list[Ends]:
        reports = super().allgather(own)
        saved = [request for ends in reports for request in ends.saved]
        return [ends._replace(saved=saved) for ends in reports]


@fault(
    "failure-on-another-rank-is-lost",
    "REPLICA-2",
    "load_ends_on_one_rank_first[shape=llama,ahead_on=0,first=load-ends]",
)
class FailureOnAnotherRankIsLost(Hooked):
    """The ranks exchange which loads have ended, and not how."""

    def allgather(self, own: Ends) -> list[Ends]:
        _, *others = super().allgather(own)
        return [own, *(Ends(its.saved, its.loaded + its.failed, []) for its in others)]
