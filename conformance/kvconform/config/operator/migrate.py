"""Bringing renamed keys up to date, one rename at a time, each read back before the next."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from kvconform.config.operator.compatibility import misfits, renames_for, uses
from kvconform.config.operator.edits import Editor
from kvconform.config.operator.findings import FileError, Finding
from kvconform.config.operator.nodes import Mapping, Scalar, descend
from kvconform.config.operator.releases import Span
from kvconform.config.operator.search import BLOCK, Site, Survey
from kvconform.config.operator.sources import Edit, Source
from kvconform.config.operator.verify import Change, reads_back
from kvref.config.problem import dotted
from kvref.config.renames import Rename

_USUAL_INDENT = 2
# ruamel.yaml and PyYAML count columns differently after these, so reading back proves nothing.
_DISPUTED_LINE_END = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class Move:
    """One old key at one site, placed in the file as it was before any edit."""

    site_index: int
    rename: Rename
    new: tuple[str, ...] | None
    line: int
    path: str

    @property
    def action(self) -> str:
        return f"move to {dotted(self.new)}" if self.new else "remove, as it sets nothing now"


@dataclass(frozen=True)
class Migration:
    """With any error among the findings, `text` is the original and there are no moves."""

    text: str
    has_block: bool
    moves: list[Move]
    findings: list[Finding]
    spans: frozenset[Span] = frozenset()  # of the keys in `text`


def migrate(text: str, release: Version | None = None) -> Migration:
    renames = list(renames_for(release))
    survey = Survey(text)
    has_block = any(site.has_block for site in survey.sites)
    moves, findings = [], survey.faults
    for index, site in enumerate(survey.sites):
        of_site = list(_moves(index, site, renames))
        moves += of_site
        findings += _conflicts(site, of_site)
    if _has_error(findings):
        return Migration(text, has_block, [], findings)
    if moves and (found := _DISPUTED_LINE_END.search(text)):
        raise FileError(
            f"YAML loaders disagree on the line separator U+{ord(found[0]):04X}. "
            "Remove or escape it, and run again.",
            Source(text).file_line(found.start()),
        )
    edited = text
    for rename in renames:
        if batch := [move for move in moves if move.rename == rename]:
            edited = _carry_out(edited, batch)
    sites = Survey(edited).sites if moves else survey.sites
    if release:
        for before, after in zip(survey.sites, sites, strict=True):
            findings += (before.finding(*misfit) for misfit in misfits(after, release))
    if _has_error(findings):
        return Migration(text, has_block, [], findings)
    spans = frozenset(use.span for site in sites for use in uses(site))
    return Migration(edited, has_block, sorted(moves, key=lambda move: move.line), findings, spans)


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _is_hoist(old: tuple[str, ...], new: tuple[str, ...] | None) -> bool:
    return new is not None and len(new) < len(old)


def _moves(index: int, site: Site, renames: list[Rename]) -> Iterator[Move]:
    for rename in renames:
        value = descend(site.mapping, rename.old)[1]
        section = descend(site.mapping, rename.old[:-1])[1]
        if (
            _is_hoist(rename.old, rename.new)
            and isinstance(section, Mapping)
            and len(section.entries) > 1
        ):
            continue  # The release has no place for the section's other keys.
        if value is not None and site.has_block:
            # A null alias means "unset", which its new key spells by being absent.
            is_null = isinstance(value, Scalar) and value.is_null
            new = None if is_null and rename.still_accepted else rename.new
            yield Move(index, rename, new, site.line(rename.old), dotted(site.path + rename.old))


def _conflicts(site: Site, moves: list[Move]) -> Iterator[Finding]:
    claims: dict[tuple[str, ...], tuple[str, ...]] = {}
    for move in moves:
        if move.new is None:
            continue
        old, parent = move.rename.old, descend(site.mapping, move.new[:-1])[1]
        taken = descend(site.mapping, move.new)[1] is not None
        rival = claims.setdefault(move.new, move.new if taken else old)
        if rival != old:
            message = f"Conflicts with {dotted(rival)} on line {site.line(rival)}."
            yield site.finding("error", old, f"{message} Keep one of them, and run again.")
        elif parent is not None and not isinstance(parent, Mapping):
            message = f"Cannot move into {dotted(move.new[:-1])}, which is not a mapping."
            yield site.finding("error", old, f"{message} Correct or remove it, and run again.")


def _carry_out(text: str, moves: list[Move]) -> str:
    survey = Survey(text)
    edits: set[Edit] = set()  # sites that share an anchor ask for the same edit
    changes: dict[Mapping, Change] = {}
    for move in moves:
        site = survey.sites[move.site_index]
        changes[site.mapping] = (move.rename.old, move.new)
        edits.update(map(site.source.file_edit, _edits(site, move.rename.old, move.new)))
    edited = _apply(text, sorted(edits))
    if edited.count("#") < text.count("#") or not reads_back(survey, edited, changes):
        first = moves[0]
        raise FileError(
            "This key cannot be migrated safely everywhere in the file: other settings share an "
            f"anchor with it, or the layout is unusual. Edit it by hand: {first.action}.",
            first.line,
            first.path,
        )
    return edited


def _edits(site: Site, old: tuple[str, ...], new: tuple[str, ...] | None) -> Iterator[Edit]:
    hoists = _is_hoist(old, new)
    if hoists:
        old = old[:-1]
    holder = descend(site.mapping, old[:-1])[1]
    assert isinstance(holder, Mapping)
    # A merged key that is overridden must go too, or it would show through afterwards.
    for owner in holder.lineage():
        for entry in owner.written:
            if entry.name != old[-1]:
                continue
            editor = Editor(site.source, owner, entry)
            if new is None:
                yield from editor.remove()
                continue
            if hoists:
                yield from editor.hoist(new[-1])
                continue
            *parents, name = new[len(old) - 1 :]
            if not parents:
                yield from editor.rename(name)
                continue
            target = descend(owner, tuple(parents))[1]
            if isinstance(target, Mapping):
                yield from editor.move(target, name)
            else:
                yield from editor.nest(parents[0], name, _indent_step(site))
            # Merging is shallow: the holder's own section hides the one that it inherits.
            in_effect = descend(holder, tuple(parents))[1]
            applies = entry is holder.entries[entry.name]
            if applies and isinstance(in_effect, Mapping) and in_effect is not target:
                yield from editor.copy(in_effect, name)


def _indent_step(site: Site) -> int:
    key, block = descend(site.mapping, (BLOCK,))
    if not isinstance(block, Mapping) or not block.written:
        return _USUAL_INDENT
    outer, inner = (
        node.start - site.source.line_start(node.start) for node in (key, block.written[0].key)
    )
    return inner - outer if 0 < inner - outer <= 8 else _USUAL_INDENT


def _apply(text: str, edits: list[Edit]) -> str:
    pieces, position = [], 0
    for edit in edits:
        pieces += [text[position : edit.start], edit.text]
        position = max(position, edit.end)
    return "".join(pieces) + text[position:]
