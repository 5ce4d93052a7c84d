"""Judging the known keys of a server's arguments by release."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from packaging.version import Version

from kvconform.llm_args.operator.models import BLOCK
from kvconform.llm_args.operator.nodes import Mapping, Scalar, descend, resolve
from kvconform.llm_args.operator.releases import (
    DEPRECATED_SINCE,
    NEWEST_FINAL,
    RELEASES,
    SPANS,
    Span,
    all_cover,
    who_takes,
)
from kvconform.llm_args.operator.renames import renames_for
from kvconform.llm_args.operator.rules import DEPRECATIONS
from kvconform.llm_args.operator.search import Site
from kvref.config import Problem
from kvref.config.problem import dotted
from kvref.config.renames import RENAMED
from kvref.config.section import Section


class Use(NamedTuple):
    """A key in a file, or its value if only some of the releases with the key take that."""

    path: tuple[str, ...]
    name: str  # as in SPANS

    @property
    def span(self) -> Span:
        return SPANS[self.name]

    @property
    def is_value(self) -> bool:
        return "=" in self.name

    @property
    def subject(self) -> str:
        return "this value" if self.is_value else "this key"

    @property
    def has_no_successor(self) -> bool:
        """Whether a release dropped it, and has nothing in its place."""
        rename = RENAMED.get(self.path)
        return self.span.after is not None and not (rename and rename.new)

    def is_under(self, other: "Use") -> bool:
        return self.path[: len(other.path)] == other.path


def uses(site: Site, path: tuple[str, ...] = ()) -> Iterator[Use]:
    """Yield the known keys and values. A section precedes its keys, and a key its value."""
    section = descend(site.mapping, path)[1]
    if not isinstance(section, Mapping):
        return
    for key, entry in section.entries.items():
        inner = (*path, key)
        name = dotted(inner)
        if not key.isidentifier() or name not in SPANS:
            continue
        yield Use(inner, name)
        value = resolve(entry.value)
        if isinstance(value, Scalar):
            spelling = "null" if value.is_null else value.text.lower()
            if f"{name}={spelling}" in SPANS:
                yield Use(inner, f"{name}={spelling}")
        yield from uses(site, inner)


def deprecations(settings: Section, release: Version | None) -> Iterator[Problem]:
    cache = getattr(settings, BLOCK)
    for rule in DEPRECATIONS:
        if not rule.is_broken_by(cache):
            continue
        path = (BLOCK, *rule.at.split("."))
        since = DEPRECATED_SINCE[dotted(path)]
        if release is None:
            yield Problem("warning", path, f"From {since} on: {rule.message}")
        elif release >= since:
            yield Problem("warning", path, rule.message)


def narrow_uses(site: Site) -> Iterator[Problem]:
    """A warning for what the newest final release is not known to take."""
    reported: list[Use] = []
    for use in uses(site):
        if use.span.covers(NEWEST_FINAL) or any(use.is_under(outer) for outer in reported):
            continue
        reported.append(use)
        yield Problem("warning", use.path, who_takes(use.subject, [use.span]) + _fate(use))


def clashes(site: Site) -> Iterator[Problem]:
    """An error for the first two keys that no release takes together.

    Pairs are enough: if every two ranges of releases overlap, all have a release in common.
    """
    for one, other in combinations({use.span: use for use in uses(site)}.values(), 2):
        if any(all_cover((one.span, other.span), release) is not False for release in RELEASES):
            continue
        old, new = (one, other) if one.span.after else (other, one)
        message = (
            f"No release takes both this and {new.name} on line {site.line(new.path)}. "
            f"{who_takes('that key', [new.span])}{_fate(old)} Choose a release with --release."
        )
        yield Problem("error", old.path, message)
        return


def misfits(site: Site, release: Version) -> Iterator[Problem]:
    """An error for what the release does not take, and a warning where that is not known."""
    refused: list[Use] = []
    doubted: list[Use] = []
    for use in uses(site):
        covered = use.span.covers(release)
        if covered or any(use.is_under(outer) for outer in refused):
            continue
        takers = who_takes("it", [use.span])
        if covered is None:
            if not any(use.is_under(outer) for outer in doubted):
                message = f"It is not known whether {release} takes {use.subject}. {takers}"
                yield Problem("warning", use.path, message)
            doubted.append(use)
            continue
        refused.append(use)
        if use.span.ended_by(release):
            message = f"{release} no longer takes {use.subject}. {takers}{_fate(use)}"
        else:
            message = f"{release} is too old for {use.subject}. {takers}"
        yield Problem("error", use.path, message + _edit_for(use, release))


def _fate(use: Use) -> str:
    """A sentence that says that the key was renamed, removed or never released, if it was."""
    if use.span.first is None:
        return " It was seen only in development builds."
    rename = RENAMED.get(use.path)
    if rename is None or use.span.after is None:
        return ""
    if rename.new is None:
        return f" It was removed by {use.span.after}."
    return f" By {use.span.after}, it was renamed to {dotted(rename.new)}."


def _edit_for(use: Use, release: Version) -> str:
    command = f"`kvconform config migrate --release {release}` makes that edit."
    for rename in renames_for(release):
        if rename.old == use.path and use.span.ended_by(release):
            return f" {command}"
        if rename.new and not rename.still_accepted and use.path in (rename.old, rename.old[:-1]):
            return f" For {dotted(rename.old)} it has {dotted(rename.new)}; {command}"
    return ""
