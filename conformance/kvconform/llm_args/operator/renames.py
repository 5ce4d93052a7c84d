"""Which of TensorRT-LLM's renames and removals of keys suit a release."""

from collections.abc import Collection, Iterator

from packaging.version import Version

from kvconform.llm_args.operator.releases import RELEASES, SPANS, Span, all_cover
from kvref.config.problem import dotted
from kvref.config.renames import BRANCH_ALIAS, RENAMES, Rename


def renames_for(release: Version) -> Iterator[Rename]:
    """Yield the renames and removals to make for `release`.

    A rename is reversed if the release has only the old key.
    """
    for rename in RENAMES:
        takes_old = _takes(release, rename.old)
        if rename.new is None:
            if takes_old is False:
                yield rename
            continue
        takes_new = _takes(release, rename.new)
        if takes_new:
            yield rename
        # Before it became an alias, the old branch key did nothing for sliding windows.
        elif takes_old and takes_new is False and rename != BRANCH_ALIAS:
            yield Rename(rename.new, rename.old, still_accepted=False)


def renames_beside(kept: Collection[Span]) -> Iterator[Rename]:
    """Yield the renames to make when no release is named. No key is removed.

    `kept` has the spans of the old keys that stay. A rename is left out if no release takes its new
    key together with them.
    """
    for rename in RENAMES:
        if rename.new is None:
            continue
        spans = [*kept, SPANS[dotted(rename.new)]]
        if any(all_cover(spans, release) is not False for release in RELEASES):
            yield rename


def _takes(release: Version, path: tuple[str, ...]) -> bool | None:
    span = SPANS.get(dotted(path))
    return span.covers(release) if span else False
