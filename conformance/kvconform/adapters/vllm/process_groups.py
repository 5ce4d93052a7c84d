"""The process groups that a real worker has joined before it creates its connector."""

from typing import NoReturn

import torch
from vllm.distributed import parallel_state

from kvconform.protocol import DeviceError

_OF_ALL_RANKS = "_WORLD", "_TP"
_OF_ONE_RANK = "_PP", "_DP", "_DCP", "_PCP"


class _Group(parallel_state.GroupCoordinator):  # type: ignore[misc]
    """A process group that reports its ranks, and refuses to communicate between them.

    A group of one rank still works, because vLLM's collectives then return at once.
    """

    def __init__(self, rank: int, ranks: list[int]) -> None:
        self.rank = self.local_rank = self.device_index = rank
        self.ranks = ranks
        self.world_size = len(ranks)
        self.rank_in_group = ranks.index(rank)
        self.device = torch.device("cpu")
        self.mq_broadcaster = None
        self.use_custom_op_call = False

    def barrier(self) -> None:
        if self.world_size > 1:
            self._refuse()

    def _refuse(self) -> NoReturn:
        advice = " Add --impl-option without=ranks." if self.world_size > 1 else ""
        raise DeviceError(
            "the connector communicates through a process group. The suite runs its workers in "
            f"turn in one process, so it has none.{advice}"
        )

    cpu_group = device_group = device_communicator = property(_refuse)


class ProcessGroups:
    """All the process groups of one tensor-parallel rank."""

    def __init__(self, rank: int, count: int) -> None:
        everyone, alone = _Group(rank, list(range(count))), _Group(rank, [rank])
        self._groups = dict.fromkeys(_OF_ALL_RANKS, everyone) | dict.fromkeys(_OF_ONE_RANK, alone)

    def make_current(self) -> None:
        """vLLM keeps the groups in global variables, as it has one rank in each process."""
        vars(parallel_state).update(self._groups)
