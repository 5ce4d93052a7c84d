"""Bringing renamed keys up to date, one rename at a time, each read back before the next."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from kvconform.llm_args.operator.compatibility import clashes, misfits, uses
from kvconform.llm_args.operator.edits import Editor
from kvconform.llm_args.operator.findings import FileError, Finding
from kvconform.llm_args.operator.models import BLOCK
from kvconform.llm_args.operator.nodes import Entry, Mapping, Scalar, descend
from kvconform.llm_args.operator.placement import misplacements
from kvconform.llm_args.operator.releases import Span, who_takes
from kvconform.llm_args.operator.renames import renames_beside, renames_for
from kvconform.llm_args.operator.scalars import is_true
from kvconform.llm_args.operator.search import Site, Survey
from kvconform.llm_args.operator.sources import Edit, Source
from kvconform.llm_args.operator.verify import Change, reads_back
from kvref.config.problem import dotted
from kvref.config.renames import BRANCH_ALIAS, Rename

_USUAL_INDENT = 2
# ruamel.yaml and PyYAML count columns differently after these, so reading back proves nothing.
_DISPUTED_LINE_END = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class Move:
    """One old key at one site, placed in the file as it was before any edit."""

    site_index: int
    rename: Rename
    line: int
    path: str

    @property
    def action(self) -> str:
        if self.rename.new is None:
            return "remove, as this release refuses it. Older releases act on it"
        return f"move to {dotted(self.rename.new)}"


@dataclass(frozen=True)
class Migration:
    """With any error among the findings, `text` is the original and there are no moves."""

    text: str
    has_block: bool
    moves: list[Move]
    findings: list[Finding]
    spans: frozenset[Span] = frozenset()  # of the keys in `text`


def migrate(text: str, release: Version | None = None) -> Migration:
    survey = Survey(text)
    has_block = any(site.has_block for site in survey.sites)
    moves: list[Move] = []
    findings = survey.faults + misplacements(survey)
    for index, site in enumerate(survey.sites):
        renames, notes = _plan(site, release)
        findings += notes
        findings += _conflicts(site, renames)
        for rename in renames:
            moves.append(Move(index, rename, site.line(rename.old), dotted(site.path + rename.old)))
    if _has_error(findings):
        return Migration(text, has_block, [], findings)
    found = _DISPUTED_LINE_END.search(text)
    if moves and found:
        raise FileError(
            f"YAML loaders disagree on the line separator U+{ord(found[0]):04X}. "
            "Remove or escape it, and run again.",
            Source(text).file_line(found.start()),
        )
    edited = text
    for rename in dict.fromkeys(move.rename for move in moves):
        edited = _carry_out(edited, [move for move in moves if move.rename == rename])
    sites = Survey(edited).sites if moves else survey.sites
    for before, after in zip(survey.sites, sites, strict=True):
        problems = misfits(after, release) if release else clashes(after)
        findings += (before.finding(*problem) for problem in problems)
    if _has_error(findings):
        return Migration(text, has_block, [], findings)
    spans = frozenset(use.span for site in sites for use in uses(site))
    return Migration(edited, has_block, sorted(moves, key=lambda move: move.line), findings, spans)


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _is_hoist(old: tuple[str, ...], new: tuple[str, ...] | None) -> bool:
    return new is not None and len(new) < len(old)


def _plan(site: Site, release: Version | None) -> tuple[list[Rename], list[Finding]]:
    """The renames to make at this site, and a warning for each old key that has to stay."""
    if not site.has_block:
        return [], []
    notes = []
    if release:
        candidates = renames_for(release)
    else:
        kept = [use for use in uses(site) if use.has_no_successor]
        for use in kept:
            message = (
                f"{who_takes(use.subject, [use.span])} The file is kept readable for them. "
                "To migrate it for a newer release, name that with --release."
            )
            notes.append(site.finding("warning", use.path, message))
        candidates = renames_beside([use.span for use in kept])
    renames = [rename for rename in candidates if _applies(site, rename)]
    if BRANCH_ALIAS in renames and not _reuses_blocks(site):
        renames.remove(BRANCH_ALIAS)
        message = "This stays: without block reuse, the server refuses its new name."
        notes.append(site.finding("warning", BRANCH_ALIAS.old, message))
    return renames, notes


def _applies(site: Site, rename: Rename) -> bool:
    value = descend(site.mapping, rename.old)[1]
    if value is None:
        return False
    if rename.still_accepted and isinstance(value, Scalar) and value.is_null:
        return False  # A null alias sets nothing, and its new name may not take null.
    section = descend(site.mapping, rename.old[:-1])[1]
    assert isinstance(section, Mapping)
    # A release without the section has no place for the section's other keys.
    return not _is_hoist(rename.old, rename.new) or len(section.entries) == 1


def _reuses_blocks(site: Site) -> bool:
    value = descend(site.mapping, (BLOCK, "enable_block_reuse"))[1]
    return value is None or (isinstance(value, Scalar) and is_true(value))


def _conflicts(site: Site, renames: list[Rename]) -> Iterator[Finding]:
    claims: dict[tuple[str, ...], tuple[str, ...]] = {}
    for old, new, _ in renames:
        if new is None:
            continue
        parent = descend(site.mapping, new[:-1])[1]
        taken = descend(site.mapping, new)[1] is not None
        rival = claims.setdefault(new, new if taken else old)
        if rival != old:
            message = f"Conflicts with {dotted(rival)} on line {site.line(rival)}."
            yield site.finding("error", old, f"{message} Keep one of them, and run again.")
        elif parent is not None and not isinstance(parent, Mapping):
            message = f"Cannot move into {dotted(new[:-1])}, which is not a mapping."
            yield site.finding("error", old, f"{message} Correct it, and run again.")


def _carry_out(text: str, moves: list[Move]) -> str:
    survey = Survey(text)
    edits: set[Edit] = set()  # sites that share an anchor ask for the same edit
    changes: dict[Mapping, Change] = {}
    for move in moves:
        site = survey.sites[move.site_index]
        changes[site.mapping] = (move.rename.old, move.rename.new)
        edits.update(map(site.source.file_edit, _edits(site, move.rename.old, move.rename.new)))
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
    if new is not None and len(new) == len(old) and new[:-1] != old[:-1]:
        yield from _edits_between_sections(site, old, new)
        return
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


def _edits_between_sections(site: Site, old: tuple[str, ...], new: tuple[str, ...]) -> list[Edit]:
    """Moves a key from one section of the block to another."""
    block = descend(site.mapping, (BLOCK,))[1]
    section = descend(site.mapping, old[:-1])[1]
    assert isinstance(block, Mapping)
    assert isinstance(section, Mapping)
    entry = section.entries[old[-1]]
    editor = Editor(site.source, _owner(section, entry), entry)
    target = descend(site.mapping, new[:-1])[1]
    if isinstance(target, Mapping):
        return editor.move(target, new[-1])
    section_entry = block.entries[old[-2]]
    section_owner = _owner(block, section_entry)
    if len(section.entries) == 1 and old[-1] == new[-1]:
        return Editor(site.source, section_owner, section_entry).rename(new[-2])
    return editor.move_to_new_section(section_owner, new[-2], new[-1], _indent_step(site))


def _owner(mapping: Mapping, entry: Entry) -> Mapping:
    """Where the entry is written: in the mapping, or in one that it merges in."""
    return next(owner for owner in mapping.lineage() if entry in owner.written)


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
