"""Renders the clauses as docs/spec.md."""

from textwrap import fill

from kvconform.spec import CHAPTERS

_PREAMBLE = """\
# The spec

<!-- Generated from conformance/kvconform/spec by `nox -s golden`. -->

A violated MUST fails the run. A missed SHOULD is reported as an advisory. Each clause belongs to a
profile. `core` binds every backend, and the others bind those that declare the
[capabilities](adapters.md#capabilities) that their cases need. Clause IDs are permanent, and
`kvconform run --clause=ID` runs the cases that cite one.

The MUST clauses follow TensorRT-LLM's KV-cache manager V2. What goes beyond it is a SHOULD, or
needs a capability of its own."""


def markdown() -> str:
    parts = [_PREAMBLE]
    for chapter in CHAPTERS:
        parts += [f"## {chapter.title}", _wrap(chapter.introduction)]
        for clause in chapter.clauses:
            parts.append(f"### {clause.id}")
            parts.append(_wrap(f"**{clause.level}** (`{clause.profile}`). {clause.text}"))
            parts.append(_wrap(f"*Why:* {clause.reason}"))
    return "\n\n".join(parts) + "\n"


def _wrap(text: str) -> str:
    return fill(text, 100, break_long_words=False, break_on_hyphens=False)
