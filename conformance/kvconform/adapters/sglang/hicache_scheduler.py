"""HiCache under SGLang's scheduler, which starts and polls every transfer."""

from collections.abc import Collection

from kvconform.adapters.sglang.hicache import HiCache
from kvconform.adapters.sglang.scheduler import SchedulerDriver


class Host(HiCache, SchedulerDriver):
    def is_transferring(self) -> bool:
        """Whether a transfer keeps SGLang's scheduler from counting as idle."""
        return bool(self.setup.store and self.cache.transfers_in_flight())

    def start_step(self) -> Collection[int]:
        """The scheduler has started the step's loads, and on a CPU they have ended."""
        return ()
