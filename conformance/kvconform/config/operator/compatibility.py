"""Judging a block's keys by release. The models know the keys of only one commit."""

from collections.abc import Iterator
from itertools import combinations
from typing import Annotated, Any, NamedTuple

from packaging.version import Version
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from kvconform.config.operator.findings import Finding
from kvconform.config.operator.nodes import Mapping, Scalar, descend, resolve
from kvconform.config.operator.releases import (
    DEPRECATED_SINCE,
    RELEASES,
    SPANS,
    Span,
    all_cover,
    in_words,
)
from kvconform.config.operator.search import BLOCK, Site
from kvref.config import BlockReuseConfig, Problem
from kvref.config.problem import KeyPath, dotted
from kvref.config.renames import RENAMED, RENAMES, Rename
from kvref.config.wording import expected, shown

OTHER_KEYS: dict[str, Any] = {
    "block_reuse_config.enable_branch_snapshot": bool,
    "block_reuse_policy": BlockReuseConfig.model_fields["policy"].annotation,
    "cold_tier_offload_min_priority": int | None,
    "defer_generation_only_release": bool,
    "disk_io_threads": Annotated[int, Field(ge=0, le=256)],
    "disk_keep_copy_after_restore": bool,
    "disk_protected_copy_fraction": Annotated[float, Field(ge=0, le=1)],
    "disk_write_through": bool,
    "host_cache_bind_to_gpu_numa_node": bool,
    "kv_pool_rebalance_config": dict[str, Any] | None,
    "mixed_precision_first_n": NonNegativeInt,
    "mixed_precision_last_n": NonNegativeInt,
    "onboard_blocks": bool,
    "remote_cache_config": dict[str, Any] | None,
}
"""The types of the keys that some release takes and the models do not."""


class Use(NamedTuple):
    """A key of a block, or its value if only some of the releases with the key take that."""

    path: tuple[str, ...]
    name: str  # as in releases.yaml

    @property
    def span(self) -> Span:
        return SPANS[self.name]

    @property
    def is_value(self) -> bool:
        return "=" in self.name


def uses(site: Site, path: tuple[str, ...] = (BLOCK,)) -> Iterator[Use]:
    """A section comes before its keys, and a key before its value."""
    section = descend(site.mapping, path)[1]
    for key, entry in section.entries.items() if isinstance(section, Mapping) else ():
        inner = (*path, key)
        if key.isidentifier() and (name := dotted(inner[1:])) in SPANS:
            yield Use(inner, name)
            if isinstance(value := resolve(entry.value), Scalar):
                name += "=null" if value.is_null else f"={value.text.lower()}"
                if name in SPANS:
                    yield Use(inner, name)
            yield from uses(site, inner)


def reconcile(
    site: Site, document: dict[str, Any], found: list[Problem], release: Version | None
) -> Iterator[Problem]:
    """The models' problems, with their refusals of what some release takes judged again."""
    foreign = {use.path: use for use in uses(site) if use.is_value or use.name in OTHER_KEYS}
    for problem in found:
        name = dotted(problem.path[1:])
        if use := foreign.get(tuple(map(str, problem.path))):
            yield from _type_problems(use, document)
            if release is None:
                message = f"{_subject(use)} is taken by {in_words([use.span])}.{_fate(use)}"
                yield Problem("warning", use.path, message)
        elif name not in DEPRECATED_SINCE or "deprecated" not in problem.message:
            yield problem
        elif release is None:
            since = f" That holds from {DEPRECATED_SINCE[name]} on."
            yield problem._replace(message=problem.message + since)
        elif release >= DEPRECATED_SINCE[name]:
            yield problem


def _type_problems(use: Use, document: dict[str, Any]) -> Iterator[Problem]:
    if use.is_value:
        return
    value: Any = document
    for key in use.path:
        if not isinstance(value, dict):  # an unrendered template, which is reported as that
            return
        value = value[key]
    adapter = TypeAdapter(OTHER_KEYS[use.name])
    try:
        adapter.validate_python(value)
    except ValidationError:
        message = f"{shown(value)} is not allowed. Write {expected(adapter.json_schema())}."
        yield Problem("error", use.path, message)


def clashes(site: Site) -> Iterator[Finding]:
    """Ranges that meet in pairs have a release in common, so pairs are enough."""
    for one, other in combinations({use.span: use for use in uses(site)}.values(), 2):
        if all(all_cover((one.span, other.span), release) is False for release in RELEASES):
            old, new = (one, other) if one.span.after else (other, one)
            message = (
                f"No release takes both this and {new.name} on line {site.line(new.path)}, which "
                f"is taken by {in_words([new.span])}.{_fate(old)}"
            )
            yield site.finding("error", old.path, message)
            return


def misfits(site: Site, release: Version) -> Iterator[Problem]:
    """What the release does not take, or may not. A refused key hides what is under it."""
    refused: set[KeyPath] = set()
    doubted: set[tuple[KeyPath, Span]] = set()
    for use in uses(site):
        covered = use.span.covers(release)
        if covered or {use.path, use.path[:-1]} & refused:
            continue
        taken = f"It is taken by {in_words([use.span])}."
        subject = _subject(use).lower()
        if covered is None:
            if (use.path[:-1], use.span) not in doubted:
                message = f"It is not known whether {release} takes {subject}. {taken}"
                yield Problem("warning", use.path, message)
            doubted.add((use.path, use.span))
            continue
        refused.add(use.path)
        if use.span.ended_by(release):
            message = f"{release} no longer takes {subject}. {taken}{_fate(use)}"
        else:
            message = f"{release} does not take {subject} yet. {taken}{_forerunner(use, release)}"
        yield Problem("error", use.path, message)


def _subject(use: Use) -> str:
    return "This value" if use.is_value else "This key"


def _fate(use: Use) -> str:
    if use.span.first is None:
        return f" Nightly builds after {use.span.before} have it."
    if not (rename := RENAMED.get(use.path)):
        return ""
    fate = f"renamed it to {dotted(rename.new)}" if rename.new else "removed it"
    return f" {use.span.after} had {fate}; `kvconform config migrate` makes that edit."


def _forerunner(use: Use, release: Version) -> str:
    for rename in renames_for(release):
        if rename.new and rename.old[:-1] == use.path:
            return (
                f" For {dotted(rename.old)} it has {dotted(rename.new)}; "
                f"`kvconform config migrate --release {release}` makes that edit."
            )
    return ""


def renames_for(release: Version | None) -> Iterator[Rename]:
    """Forwards where the release has the new key, and back where it has only the old one."""
    if release is None:
        yield from RENAMES
        return
    for rename in RENAMES:
        old = _takes(release, rename.old)
        if rename.new is None:
            if old is False:
                yield rename
        elif new := _takes(release, rename.new):
            yield rename
        elif old and new is False:
            yield Rename(rename.new, rename.old, still_accepted=False)


def _takes(release: Version, path: tuple[str, ...]) -> bool | None:
    span = SPANS.get(dotted(path[1:]))
    return span.covers(release) if span else False
