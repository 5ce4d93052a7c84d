"""Sorts the differences between two manifests into breaking and compatible ones."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvconform.llm_args.manifest.format import Manifest, Row, SectionRow, Trigger, type_atoms

_BREAKING = ("removed", "renamed", "narrowed", "new default")


class Change(NamedTuple):
    path: str
    kind: str
    detail: str

    @property
    def is_breaking(self) -> bool:
        """Whether a file that worked may now be refused, or mean something else."""
        return self.kind in _BREAKING


def compare(old: Manifest, new: Manifest) -> list[Change]:
    return sorted([*_field_changes(old, new), *_section_changes(old, new)])


def summary(changes: Sequence[Change]) -> str:
    lines = []
    for title, is_breaking in (("Breaking", True), ("Compatible", False)):
        if chosen := [change for change in changes if change.is_breaking == is_breaking]:
            lines.append(f"{title} changes:")
            lines += [f"  {c.kind:<12} {c.path or '(root)'}: {c.detail}" for c in chosen]
    return "\n".join(lines)


def _field_changes(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = ({row.path: row for row in side.fields} for side in (old, new))
    successors = set()
    for path, row in before.items():
        if path in after:
            yield from _row_changes(row, after[path])
        elif successor := next((r for r in new.fields if _was_called(r, path)), None):
            yield Change(path, "renamed", f"is now {successor.path}")
            if successor.path not in before:
                successors.add(successor.path)
                yield from (c for c in _row_changes(row, successor) if c.is_breaking)
        else:
            yield Change(path, "removed", "no field has it as a former name")
    for path in after.keys() - before.keys() - successors:
        if after[path].required and _binds_old_files(path, old, new):
            yield Change(path, "narrowed", "is new and required")
        else:
            yield Change(path, "added", after[path].type)


def _was_called(row: Row, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    is_sibling = row.path.rpartition(".")[0] == parent
    return path in row.former_names or (is_sibling and name in row.former_names)


def _binds_old_files(path: str, old: Manifest, new: Manifest) -> bool:
    """Whether an old file can have the section that this path is in."""
    parent = path.rpartition(".")[0]
    if any(section.path == parent for section in old.sections):
        return True
    is_required = any(section.path == parent and section.required for section in new.sections)
    return bool(parent) and is_required and _binds_old_files(parent, old, new)


def _row_changes(old: Row, new: Row) -> Iterator[Change]:
    def differ(name: str) -> Iterator[str]:
        was, now = (json.dumps(getattr(row, name), sort_keys=True) for row in (old, new))
        if was != now:
            yield f"{name} {was} -> {now}"

    for detail in differ("required"):
        yield Change(new.path, "narrowed" if new.required else "widened", detail)
    if not (old.required or new.required):
        yield from (Change(new.path, "new default", detail) for detail in differ("default"))
    for names, accepts_all in (
        (("type", "allowed_values"), _takes_values_of),
        (("bounds",), _takes_range_of),
    ):
        if not accepts_all(new, old):
            kind = "narrowed"
        elif accepts_all(old, new):
            kind = "restated"
        else:
            kind = "widened"
        if details := [detail for name in names for detail in differ(name)]:
            yield Change(new.path, kind, "; ".join(details))
    for name in ("status", "former_names", "added_bounds"):
        yield from (Change(new.path, "annotated", detail) for detail in differ(name))


def _takes_values_of(wide: Row, narrow: Row) -> bool:
    atoms = type_atoms(wide.type)

    def takes(atom: str) -> bool:
        *outer, name = atom.rstrip("]").split("[")
        wider = [[*outer, name], *([*outer[:depth], "any"] for depth in range(len(outer) + 1))]
        if name == "int":
            wider.append([*outer, "float"])
        return any("[".join(parts) + "]" * (len(parts) - 1) in atoms for parts in wider)

    def takes_literals(atom: str) -> bool:
        return all(
            (takes(atom) and value in wide.allowed_values)
            or takes(atom.replace("literal", type(value).__name__))
            for value in narrow.allowed_values
        )

    return all(takes_literals(a) if "literal" in a else takes(a) for a in type_atoms(narrow.type))


def _takes_range_of(wide: Row, narrow: Row) -> bool:
    return all(_implies(narrow.bounds, key, limit) for key, limit in wide.bounds.items())


def _implies(bounds: Mapping[str, Any], key: str, limit: Any) -> bool:
    if bounds.get(key) == limit:
        return True
    subject, tightness = _tightness(key, limit)
    others = (_tightness(*bound) for bound in bounds.items())
    return bool(tightness) and any(of == subject and other >= tightness for of, other in others)


def _tightness(key: str, limit: Any) -> tuple[str, tuple[Any, ...]]:
    """What a bound limits, and a rank that grows as it admits less. Patterns have no rank."""
    subject = key.replace("exclusiveM", "m")
    sign = {"min": 1, "max": -1}.get(subject.rpartition(".")[2][:3])
    is_ranked = sign and isinstance(limit, int | float)
    is_exclusive = subject != key
    rank = (sign * limit, is_exclusive) if is_ranked else ()
    return subject, rank


def _section_changes(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = ({row.path: row for row in side.sections} for side in (old, new))
    for path in before.keys() - after.keys():
        yield Change(path, "removed", "the whole section")
    for path, section in after.items():
        if path in before:
            yield from _section_row_changes(before[path], section)
            yield from _new_rules(old, before[path], section)
        elif section.required and _binds_old_files(path, old, new):
            yield Change(path, "narrowed", "is a new and required section")
        else:
            yield Change(path, "added", "a section")


def _section_row_changes(old: SectionRow, new: SectionRow) -> Iterator[Change]:
    for name, strict in (("required", True), ("nullable", False), ("accepts_unknown_keys", False)):
        if (now := getattr(new, name)) != getattr(old, name):
            kind = "narrowed" if now == strict else "widened"
            yield Change(new.path, kind, f"{name} is now {json.dumps(now)}")
    for digest in old.rules.keys() - new.rules.keys():
        yield Change(new.path, "widened", f"a rule is gone: {old.rules[digest]}")
    for name in ("status", "retired_keys"):
        if (now := getattr(new, name)) != (was := getattr(old, name)):
            yield Change(new.path, "annotated", f"{name} {json.dumps(was)} -> {json.dumps(now)}")


def _new_rules(manifest: Manifest, old: SectionRow, new: SectionRow) -> Iterator[Change]:
    for digest in new.rules.keys() - old.rules.keys():
        triggers = new.triggers.get(digest, [])
        if any(_was_refused(trigger, manifest, old) for trigger in triggers):
            yield Change(new.path, "added", f"a rule on a new key or value: {new.rules[digest]}")
        else:
            yield Change(new.path, "narrowed", f"a new or changed rule: {new.rules[digest]}")


def _was_refused(trigger: Trigger, old: Manifest, ruled: SectionRow) -> bool:
    """Whether `old` refused every file that has this trigger. Its rule belongs to `ruled`."""
    sections = {section.path: section for section in old.sections}
    parent = sections.get(trigger.path.rpartition(".")[0])
    # JSON Schema's `required` holds of null, so a null section has every key that a rule asks for.
    if parent is None or (parent.nullable and parent is not ruled):
        return False
    row = next((row for row in old.fields if row.path == trigger.path), None)
    if row is None:
        return trigger.path not in sections and not parent.accepts_unknown_keys
    if trigger.values is None or row.type != "literal":
        return False
    return not any(value in row.allowed_values for value in trigger.values)
