"""When a request's tokens become reusable, and which of its window pages are worth keeping."""

from collections.abc import Callable, Sequence

import numpy as np

from kvref.config import KvCacheConfig
from kvref.group import Group, blocks_for
from kvref.notices import Notice
from kvref.pages import Pages
from kvref.request import Request

_WINDOWS_PER_SPARED = 32


class CommitPolicy:
    def __init__(
        self, config: KvCacheConfig, groups: Sequence[Group], notify: Callable[[Notice], None]
    ) -> None:
        has_state = any(group.kind.is_recurrent for group in groups)
        self._frees_blocks = any(group.frees_blocks for group in groups)
        self.name = (reuse := config.block_reuse_config).policy
        self._reuse = config.enable_block_reuse
        self._tokens_per_block = config.tokens_per_block
        self._snapshots = config.mamba_state_config if has_state else None
        if has_state and self._reuse and self.name == "all_reusable":
            self.name = "per_request"
            why = "a recurrent state can be reused only where a snapshot was taken"
            notify(Notice("policy", f"policy all_reusable acts as per_request: {why}"))
        self.min_snapshot = self._reuse and self.name != "all_reusable"
        """Whether a commit keeps only what is needed to resume at its end."""
        self.rewind = 0 if self.min_snapshot else reuse.swa_endpoint_rewind_tokens

    def commit_points(self, prompt_length: int, branch: int) -> list[int]:
        """`branch` is where the prompt leaves the tokens that the cache knows."""
        if not self.min_snapshot:
            return []
        if (snapshots := self._snapshots) is None:
            return [prompt_length]
        points = {*snapshots.additional_snapshot_offsets_from_start}
        points |= {prompt_length - back for back in snapshots.additional_snapshot_offsets_from_end}
        if interval := snapshots.periodic_snapshot_interval:
            points.update(range(interval, prompt_length + 1, interval))
        if snapshots.enable_branch_snapshot:
            points.add(branch)
        return sorted(point for point in points if 0 < point <= prompt_length)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        """How many of the request's tokens should be reusable by now."""
        history = request.settled
        if not self._reuse:
            return 0
        if self.min_snapshot:
            return history if history in request.commit_points else 0
        if closing or history == request.prompt_length:
            return history
        # A reply waits for the release, unless a window would leave its pages behind before then.
        if history > request.prompt_length and not self._frees_blocks:
            return 0
        return history - history % self._tokens_per_block

    def expendable(self, request: Request, group: Group) -> Pages:
        """The stale blocks that no hit is likely to need. A next turn resumes within `rewind` of
        the prompt's end. A few windows before that are spared too, or else a prefix would be
        useless as soon as it lost its tail."""
        position = max(0, min(request.settled, request.prompt_length - self.rewind))
        window = blocks_for(position + 1 - group.kind.unread(position).stop, self._tokens_per_block)
        stale = group.stale(position)
        blocks = np.arange(stale.start, stale.stop)
        return blocks.compress((blocks // window + 1) % _WINDOWS_PER_SPARED != 0)
