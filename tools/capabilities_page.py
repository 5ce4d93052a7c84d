"""docs/capabilities.md, from the docstrings of `kvconform.protocol`."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from itertools import pairwise
from textwrap import fill

from kvconform import protocol
from kvconform.protocol import Capability, declaration
from kvconform.protocol.manager import INTERFACES
from kvconform.sim.case import CAPABILITIES_BY_PROFILE
from kvconform.spec import CLAUSES, PROFILES
from results_page import markdown

_PREAMBLE = """\
# Capabilities, traits and types

<!-- Generated from conformance/kvconform/protocol by `nox -s golden`. -->

This page is for looking things up while you write an adapter. Begin with
[the adapter guide](adapters.md), which explains the terms and the methods that every manager has.
All the names here come from `kvconform.protocol`. An ID such as PAGE-2 is a clause of the spec.

- [Capabilities](#capabilities) are the optional features that your backend has.
- [Traits](#traits) are the choices that it makes where the spec allows several.
- [Quirks](#quirks) are the shortcomings that it shares with TensorRT-LLM.
- [Types](#types) are the values that the methods take and return."""

_CAPABILITIES = """\
## Capabilities

List your capabilities in `Declaration.capabilities`. Where one *needs* others, declare those too.
A setting such as `kv_cache_config.dtype` is a path in `Setup.llm_args`. The classes below show the
methods to add. They are there for type checkers, and you need not inherit from them.

A *profile* is a set of cases that `--profile` selects and `--require` insists on. A case whose
capabilities and clauses are in several profiles belongs to the last of them in this table."""

_TRAITS = """\
## Traits

Return your traits in `Layout.traits`, as in `Traits(eviction="lru")`.
[`kvconform traits`](adapters.md#traits) finds them for you."""

_TYPES = """\
## Types

These are frozen dataclasses, and their fields are listed in order. `Positive` is an `int` of at
least 1, and `Signed` is any `int`. A plain `int` in an answer is at least 0. `Truthy` is a `bool`,
or any value that Python can test for truth."""

_PROFILE_MEMBERS = CAPABILITIES_BY_PROFILE | {"config": {Capability.CONFIG}}
"""The parser's cases get their profile from their clauses, so that table lacks `config`."""

_FURTHER_INTERFACES: dict[Capability, type] = {
    Capability.CACHED_PAGES: protocol.ReadingTiers,
    Capability.CONNECTOR: protocol.Connector,
    Capability.CONFIG: protocol.Parsing,
}
"""Methods that belong with a capability, although not every manager that declares it has them."""


def page() -> str:
    parts = [_link_clauses(_PREAMBLE), *_capabilities(), *_traits(), *_quirks(), *_types()]
    return "\n\n".join(parts) + "\n"


def _capabilities() -> Iterator[str]:
    """Yield a table of the profiles, and then an entry for each capability in the table's order."""
    members = {
        f"`{profile}`": [c for c in Capability if c in _PROFILE_MEMBERS[profile]]
        for profile in PROFILES
        if profile in _PROFILE_MEMBERS
    }
    in_a_profile = set[Capability]().union(*members.values())
    members = {"none of its own": [c for c in Capability if c not in in_a_profile], **members}
    rows = [
        [profile, ", ".join(f"[`{c.value}`](#{c.value})" for c in capabilities)]
        for profile, capabilities in members.items()
    ]
    yield _CAPABILITIES
    yield markdown([["Profile", "Capabilities"], *rows]).rstrip()

    docstrings = _attribute_docstrings(_body(Capability))
    for profile, capabilities in members.items():
        for capability in capabilities:
            yield f"### `{capability.value}`"
            yield _prose(f"{docstrings[capability.name]} Profile: {profile}.")
            for interface in (INTERFACES.get(capability), _FURTHER_INTERFACES.get(capability)):
                if interface:
                    yield f"```python\n{inspect.getsource(interface)}```"


def _traits() -> Iterator[str]:
    yield _TRAITS
    body = _body(protocol.Traits)
    docstrings = _attribute_docstrings(body)
    for node in body:
        if isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target)
            yield f"### `{name}`"
            yield f"Type: `{_source(node.annotation)}`. Default: `{_default(node)}`."
            yield _prose(docstrings[name])


def _quirks() -> Iterator[str]:
    module = ast.parse(inspect.getsource(declaration))
    yield "## Quirks"
    yield _prose(_attribute_docstrings(module.body)["Quirk"])
    yield "[The page on TensorRT-LLM](tensorrt-llm.md#quirks) says which of them its source has."


def _types() -> Iterator[str]:
    yield _TYPES
    for name in protocol.__all__:
        kind = getattr(protocol, name)
        if isinstance(kind, type) and is_dataclass(kind) and name != "Traits":
            yield f"### Type `{name}`"
            yield _prose(inspect.getdoc(kind) or "")
            yield "\n".join(_members(kind))


def _members(kind: type) -> Iterator[str]:
    """Yield a list item for each field, property and method of a dataclass."""
    body = _body(kind)
    docstrings = _attribute_docstrings(body)
    for node in body:
        if isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target)
            default = f" = {_default(node)}" if node.value else ""
            yield _item(f"`{name}: {_source(node.annotation)}{default}`", docstrings.get(name))
        elif isinstance(node, ast.FunctionDef):
            is_property = isinstance(getattr(kind, node.name), property)
            arguments = ", ".join(map(_source, node.args.args[1:]))
            title = f"`{node.name}` (a property)" if is_property else f"`{node.name}({arguments})`"
            yield _item(title, ast.get_docstring(node))


def _item(title: str, docstring: str | None) -> str:
    if docstring is None:
        return f"- {title}"
    return _wrap(f"- {title}. {_link_clauses(' '.join(docstring.split()))}", indent="  ")


def _body(kind: type) -> list[ast.stmt]:
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    return definition.body


def _attribute_docstrings(body: list[ast.stmt]) -> dict[str, str]:
    """Map each name that these statements assign to the string that follows its assignment."""
    docstrings = {}
    for statement, following in pairwise(body):
        match statement, following:
            case (
                ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def _default(field: ast.AnnAssign) -> str:
    match field.value:
        case ast.Call(keywords=[ast.keyword(arg="default_factory", value=factory)]):
            return f"{_source(factory)}()"
        case value:
            assert value is not None
            return _source(value)


def _source(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


def _prose(docstring: str) -> str:
    """Link a docstring's clauses, and wrap its paragraphs again. Lists keep their lines."""
    paragraphs = _link_clauses(docstring).split("\n\n")
    return "\n\n".join(text if text.startswith("- ") else _wrap(text) for text in paragraphs)


def _link_clauses(text: str) -> str:
    def link(match: re.Match[str]) -> str:
        return f"[{CLAUSES[match[0]].id}](spec.md#{match[0].lower()})"

    return re.sub(r"\b[A-Z]+-\d+\b", link, text)


def _wrap(text: str, indent: str = "") -> str:
    return fill(text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
