"""When a request's tokens become reusable, and which of its window pages are worth keeping."""

from collections.abc import Callable, Sequence

import numpy as np

from kvref.config import KvCacheConfig
from kvref.group import Group, blocks_for
from kvref.notices import Notice
from kvref.pages import Pages
from kvref.request import Request

_WINDOWS_PER_SPARED = 32
"""Of this many consecutive windows of stale blocks, the last is not expendable."""


class CommitPolicy:
    """Applies `block_reuse_config.policy`.

    `all_reusable` commits every block, so that a hit can end anywhere. `per_request` and
    `per_conversation` commit only at certain points, such as the end of the prompt, and keep only
    the window pages and the state that are needed to resume there: a *minimum snapshot*.
    """

    def __init__(
        self, config: KvCacheConfig, groups: Sequence[Group], notify: Callable[[Notice], None]
    ) -> None:
        has_state = any(group.kind.is_recurrent for group in groups)
        self._frees_blocks = any(group.frees_blocks for group in groups)
        self.name = config.block_reuse_config.policy
        """The policy in effect, which for a recurrent model may not be the configured one."""
        self._reuse = config.enable_block_reuse
        self._tokens_per_block = config.tokens_per_block
        self._snapshots = config.mamba_state_config if has_state else None
        branches = config.block_reuse_config.enable_branch_snapshot
        self._snapshots_branches = branches and self._frees_blocks
        if has_state and self._reuse and self.name == "all_reusable":
            self.name = "per_request"
            why = "a recurrent state can be reused only where a snapshot was taken"
            notify(Notice("policy", f"policy all_reusable acts as per_request: {why}"))
        self.min_snapshot = self._reuse and self.name != "all_reusable"
        """Whether a commit keeps only what is needed to resume at its end."""
        rewind = config.block_reuse_config.swa_endpoint_rewind_tokens
        self.rewind = 0 if self.min_snapshot else rewind
        """How many tokens before a prompt's end the next turn may resume, or 0 if that is unset."""

    def commit_points(self, prompt_length: int, branch: int) -> list[int]:
        """Return the positions, ascending, at which a prompt's minimum snapshots are taken.

        `branch` is the position at which the prompt branches off from the cached prefixes.
        """
        if not self.min_snapshot:
            return []
        snapshots = self._snapshots
        points = {branch} if self._snapshots_branches else set()
        if snapshots is None:
            points.add(prompt_length)
        else:
            points.update(snapshots.additional_snapshot_offsets_from_start)
            for offset in snapshots.additional_snapshot_offsets_from_end:
                points.add(prompt_length - offset)
            interval = snapshots.periodic_snapshot_interval
            if interval:
                points.update(range(interval, prompt_length + 1, interval))
        return sorted(point for point in points if 0 < point <= prompt_length)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        """Return how many of the request's tokens to commit now, or 0 if no commit is due.

        `closing` says that the request is being released or forked.
        """
        settled = request.settled
        if not self._reuse:
            return 0
        if self.min_snapshot:
            return settled if settled in request.commit_points else 0
        keyed = min(settled, request.keyed)
        if closing or settled == request.prompt_length:
            return keyed
        # Generated tokens are committed at release, unless a window would drop their pages sooner.
        if settled > request.prompt_length and not self._frees_blocks:
            return 0
        return keyed - keyed % self._tokens_per_block

    def last_hit_within(self, request: Request, length: int) -> int:
        """Return the longest hit, within `length`, that the request's prompt is sure to allow."""
        if not self._reuse:
            return 0
        if self.min_snapshot and self._frees_blocks:
            return max((point for point in request.commit_points if point <= length), default=0)
        return length - length % self._tokens_per_block

    def expendable(self, request: Request, group: Group) -> Pages:
        """Return the indices of the request's stale blocks that no hit is likely to need.

        The next turn is expected to resume within `rewind` tokens of the prompt's end, so only
        blocks that are stale before then qualify. Among those, a whole window is spared at
        intervals. Otherwise a cached prefix would be useless as soon as it lost its end.
        """
        earliest_resume = request.prompt_length - self.rewind
        position = max(0, min(request.settled, earliest_resume))
        window_tokens = position + 1 - group.kind.unread(position).stop
        window_blocks = blocks_for(window_tokens, self._tokens_per_block)
        stale = group.stale(position)
        blocks = np.arange(stale.start, stale.stop)
        window_numbers = blocks // window_blocks + 1
        is_expendable = window_numbers % _WINDOWS_PER_SPARED != 0
        return blocks.compress(is_expendable)
