"""What each moment in a request's life commits."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from kvconform.driver.config import Settings
from kvconform.driver.state import Seq
from kvconform.protocol import Reason

Windows = Literal["all", "last", "none"]


@dataclass(frozen=True)
class Commit:
    """A request's first `length` tokens become reusable."""

    length: int
    required_by: str | None
    """The clause under which these tokens must now be reusable. `None` if they only may be."""
    _: KW_ONLY
    windows: Windows
    """Which window pages are kept. `last` means those that a request reads to resume there."""
    has_state: bool
    """Whether the recurrent state after those tokens is kept."""


def snapshot_points(snapshots: Mapping[str, Any], policy: str | None, prompt: int) -> list[int]:
    interval = 0 if policy == "per_conversation" else snapshots.get("periodic_snapshot_interval", 0)
    points = [
        *(range(interval, prompt + 1, interval) if interval else ()),
        *snapshots.get("additional_snapshot_offsets_from_start", ()),
        *(prompt - back for back in snapshots.get("additional_snapshot_offsets_from_end", ())),
    ]
    return sorted({point for point in points if 0 < point <= prompt})


def _optional(settings: Settings, seq: Seq, length: int, *, at_state: bool) -> Commit:
    # What a preempted request had generated is part of the prompt with which it comes back.
    end = length if settings.traits.reuses_generated else min(length, seq.length_when_looked_up)
    return Commit(end, None, windows="all", has_state=at_state and end == length)


def _by_retention(settings: Settings, length: int, clause: str, *, at_state: bool) -> Commit:
    kept = settings.traits.retention == "every_block"
    return Commit(length, clause, windows="all" if kept else "none", has_state=at_state)


def on_reserved(settings: Settings, seq: Seq) -> Iterator[Commit]:
    end = min(seq.reserved, len(seq.tokens) - seq.drafts)
    if settings.traits.publishes == "reserved" and not settings.min_snapshot:
        offset = end % settings.block
        yield _optional(settings, seq, end - offset, at_state=not offset)
    elif settings.traits.publishes == "next_step":
        # The next step, which publishes these tokens, may be reserved before this step has run.
        yield _optional(settings, seq, end, at_state=True)


def on_computed(settings: Settings, seq: Seq) -> Iterator[Commit]:
    end, prompt = seq.position, seq.prompt_length
    if settings.policy is None:
        yield from _without_policy(settings, seq)
    elif settings.snapshots is not None:
        for point in snapshot_points(
            settings.snapshots, settings.policy, prompt - settings.lookahead
        ):
            if seq.last_start < point <= end:
                yield Commit(point, "SNAP-2", windows="last", has_state=True)
    elif seq.last_start < prompt <= end:
        windows: Windows = "last" if settings.min_snapshot else "all"
        yield Commit(prompt, "POLICY-3", windows=windows, has_state=False)
    elif end < prompt and not settings.min_snapshot:
        yield Commit(end - end % settings.block, "POLICY-1", windows="all", has_state=False)
    if settings.min_snapshot and settings.branch_snapshots and end <= prompt:
        yield Commit(end, None, windows="last", has_state=True)
    if settings.policy and end > prompt and settings.traits.reuses_generated:
        yield Commit(end, None, windows="all", has_state=True)


def _without_policy(settings: Settings, seq: Seq) -> Iterator[Commit]:
    end, prompt, block = seq.position, seq.prompt_length, settings.block
    yield _optional(settings, seq, end, at_state=True)
    publishes = settings.traits.publishes
    is_early = publishes == "finished" or (publishes in ("next_step", "prefilled") and end < prompt)
    if seq.last_start >= prompt or is_early:
        return
    whole = min(end, prompt) // block * block
    last_boundary = (prompt - 1) // block * block
    if settings.traits.retention == "prompt_end" and seq.last_start < last_boundary <= end:
        yield Commit(last_boundary, "REUSE-3", windows="last", has_state=last_boundary == end)
    yield _by_retention(settings, whole, "REUSE-3", at_state=whole == end)


def on_released(
    settings: Settings, seq: Seq, reason: Reason, *, may_have_evicted: bool
) -> Iterator[Commit]:
    if not settings.min_snapshot:
        yield _optional(settings, seq, seq.position, at_state=True)
    if reason != "finished" or seq.position < seq.prompt_length:
        return
    if settings.policy is None:
        end = seq.prompt_length
        if may_have_evicted and settings.traits.publishes != "finished":
            # The partial last block may have been committed earlier, in a page that no request
            # holds: a copy, or that of a longer sibling. So it may rightly be gone by now.
            end -= end % settings.block
        yield _by_retention(settings, end, "REUSE-3", at_state=False)
    if settings.traits.reuses_generated and seq.position > seq.prompt_length:
        # A fork may have committed a copy of the last block already, which may be gone by now.
        end = (
            seq.position - seq.position % settings.block if seq.shares_last_block else seq.position
        )
        yield _by_retention(settings, end, "REUSE-6", at_state=False)
