"""Which of TensorRT-LLM's renames and removals of keys suit a release."""

from collections.abc import Collection, Iterator

from packaging.version import Version

from kvconform.llm_args.operator.releases import RELEASES, SPANS, Span, all_cover
from kvref.config.problem import dotted
from kvref.config.renames import BRANCH_ALIAS, RENAMES, Rename


def renames_for(release: Version) -> Iterator[Rename]:
    """Forwards where the release has the new key, and back where it has only the old one."""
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
    """With no release named: no removal, and no new key that no release takes with `kept`."""
    for rename in RENAMES:
        if rename.new is None:
            continue
        spans = [*kept, SPANS[dotted(rename.new)]]
        if any(all_cover(spans, release) is not False for release in RELEASES):
            yield rename


def _takes(release: Version, path: tuple[str, ...]) -> bool | None:
    span = SPANS.get(dotted(path))
    return span.covers(release) if span else False
