"""When a request's tokens become reusable."""

from kvref.config import KvCacheConfig
from kvref.request import Request


class CommitPolicy:
    def __init__(self, config: KvCacheConfig) -> None:
        self.name = config.block_reuse_config.policy
        self._reuse = config.enable_block_reuse
        self._tokens_per_block = config.tokens_per_block
        self.min_snapshot = self._reuse and self.name != "all_reusable"
        """Whether a commit keeps only what is needed to resume at its end."""

    def commit_points(self, prompt_length: int) -> list[int]:
        return [prompt_length] if self.min_snapshot else []

    def commit_end(self, request: Request, *, closing: bool) -> int:
        """How many of the request's tokens should be reusable by now."""
        history = request.history
        if not self._reuse:
            return 0
        if self.min_snapshot:
            return history if history in request.commit_points else 0
        if closing or history == request.prompt_length:
            return history
        return history - history % self._tokens_per_block
