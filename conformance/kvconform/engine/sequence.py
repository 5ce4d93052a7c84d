"""The suite's own record of a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvconform.engine import fingerprint
from kvconform.protocol import Media, Request, Scope


@dataclass(frozen=True)
class Prompt:
    """Tokens, with all else that decides whose KV they may share."""

    tokens: Sequence[int]
    scope: Scope = field(default_factory=Scope)
    media: Sequence[Media] = ()


class Seq:
    """One admission of a request. If it is admitted again after a release, that is another."""

    def __init__(self, request: Request, model: str) -> None:
        self.request, self._model = request, model
        self.name, self.scope, self.media = request.id, request.scope, request.media
        self.tokens = list(request.tokens)
        """The prompt, then what has been generated."""
        self.words = fingerprint.inputs(self.tokens, self.media)
        self.prompt_length = len(self.tokens)
        self.hit: int | None = None
        """How many tokens it reused, from the connector too. `None` while it is queued."""
        self.local_hit = 0
        self.position = 0
        """How many tokens have their KV."""
        self.reserved = 0
        """How many tokens have been granted or reused."""
        self.last_start = 0
        """Where the last step that has run began, or else the local hit. A manager may free the
        pages that are stale by now one step late."""
        self.position_when_granted = 0
        """Its position at its latest grant, which lags further if steps are reserved ahead."""
        self.first_step: int | None = None
        """The step in which it first ran. Until then its slots need not be readable."""
        self.computed_most = 0
        """The furthest that it has been granted. Preemption does not lower this."""
        self.drafts = 0
        """How many of its last tokens may yet be rejected."""
        self.suspended = False
        self.was_granted = False
        self.found_no_room = False
        """Whether it waited for room, and so may have been looked up before its first grant."""
        self.begins_anywhere = False
        """Whether the model cannot know where its first grant should begin."""
        self._fingerprints: fingerprint.Words = np.empty(0, np.uint64)

    def __repr__(self) -> str:
        return self.name

    @property
    def fingerprints(self) -> fingerprint.Words:
        if len(self._fingerprints) != len(self.words):
            self._fingerprints = fingerprint.fingerprints(self._model, self.scope, self.words)
        return self._fingerprints

    @property
    def remaining(self) -> int:
        """How many of its tokens have not been granted yet."""
        return len(self.tokens) - self.reserved

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.words.append(token)

    def rewind(self, length: int) -> None:
        del self.tokens[length:], self.words[length:]
        self._fingerprints = self._fingerprints[:length]
        self.position = self.reserved = min(self.position, length)
        self.computed_most, self.drafts = min(self.computed_most, length), 0

    def start_at(self, hit: int) -> None:
        self.hit = self.local_hit = self.position = self.reserved = self.last_start = hit

    def requeue(self) -> None:
        """The manager has taken its pages. It will look the request up again."""
        self.start_at(0)
        self.hit = self.first_step = None
        self.was_granted = self.found_no_room = self.begins_anywhere = False
