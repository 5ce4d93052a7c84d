"""What each moment in a request's life commits."""

from collections.abc import Iterator
from typing import NamedTuple

from kvconform.engine.config import Settings
from kvconform.engine.sequence import Seq
from kvconform.protocol import Reason


class Commit(NamedTuple):
    length: int
    owed_by: str | None
    """The clause under which these tokens must now be reusable. `None` if they only may be."""


def _allowed(settings: Settings, seq: Seq, length: int) -> Commit:
    generated = settings.traits.reuses_generated
    return Commit(length if generated else min(length, seq.prompt_length), None)


def on_reserved(settings: Settings, seq: Seq) -> Iterator[Commit]:
    if settings.traits.publishes == "reserved" and not settings.min_snapshot:
        yield _allowed(settings, seq, seq.reserved - seq.reserved % settings.block)


def on_computed(settings: Settings, seq: Seq) -> Iterator[Commit]:
    end, prompt = seq.position, seq.prompt_length
    whole = end - end % settings.block
    if settings.policy is None:
        yield _allowed(settings, seq, end)
        if seq.last_start < prompt and settings.traits.publishes != "finished":
            yield Commit(min(whole, prompt - prompt % settings.block), "REUSE-3")
        return
    if seq.last_start < prompt <= end:
        yield Commit(prompt, "POLICY-3")
    elif end < prompt and not settings.min_snapshot:
        yield Commit(whole, "POLICY-1")
    if end > prompt and settings.traits.reuses_generated:
        yield Commit(end, None)


def on_released(settings: Settings, seq: Seq, reason: Reason) -> Iterator[Commit]:
    if not settings.min_snapshot:
        yield _allowed(settings, seq, seq.position)
    if reason != "finished" or seq.position < seq.prompt_length:
        return
    if settings.policy is None:
        yield Commit(seq.prompt_length, "REUSE-3")
    if settings.traits.reuses_generated and seq.position > seq.prompt_length:
        yield Commit(seq.position, "REUSE-6")
