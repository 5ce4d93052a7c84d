"""The reference's modules as text, and a way to import altered ones in their place."""

import ast
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

ADAPTER = "kvconform.adapters.kvref"


@dataclass(frozen=True)
class Statement:
    function: str
    node: ast.stmt
    first_line: str

    @property
    def key(self) -> str:
        return f"{self.function}: {self.first_line}"


@dataclass(frozen=True)
class Source:
    module: str
    path: Path
    text: str

    def compile(self, altered: str | ast.Module | None = None) -> CodeType:
        return compile(altered or self.text, self.path, "exec")

    def statements(self, tree: ast.Module) -> Iterator[Statement]:
        """Each function, then the statements in it, the outer ones first."""
        lines = self.text.splitlines()
        for name, function in _functions(tree, self.module.removeprefix("kvref.")):
            for node in ast.walk(function):
                if isinstance(node, ast.stmt):
                    yield Statement(name, node, lines[node.lineno - 1].strip())

    @cached_property
    def statement_at(self) -> dict[int, Statement]:
        """For each line of a function, the innermost statement to which it belongs."""
        return {
            line: statement
            for statement in self.statements(ast.parse(self.text))
            for line in range(statement.node.lineno, (statement.node.end_lineno or 0) + 1)
        }


def _functions(scope: ast.Module | ast.ClassDef, name: str) -> Iterator[tuple[str, ast.stmt]]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{name}.{node.name}")
        elif isinstance(node, ast.FunctionDef):
            yield f"{name}.{node.name}", node


def read_sources(reference: Path) -> list[Source]:
    """All of kvref but `config`, which the golden manifest guards."""
    sources = []
    for path in sorted((reference / "kvref").rglob("*.py")):
        parts = path.relative_to(reference).with_suffix("").parts
        if parts[1] != "config":
            module = ".".join(parts).removesuffix(".__init__")
            sources.append(Source(module, path, path.read_text("utf-8")))
    return sources


class _Loader(SourceFileLoader):
    code: CodeType

    def get_code(self, fullname: str) -> CodeType:
        return self.code


@dataclass
class _Finder:
    codes: Mapping[str, CodeType]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.codes:
            return None
        loader = _Loader(name, self.codes[name].co_filename)
        loader.code = self.codes[name]
        return spec_from_file_location(name, loader.path, loader=loader)


def substitute(codes: Mapping[str, CodeType]) -> None:
    """Make the next import of the adapter build it on `codes`, in place of kvref's own modules."""
    sys.meta_path.insert(0, _Finder(codes))
    for name in [name for name in sys.modules if name in codes or name.startswith(ADAPTER)]:
        del sys.modules[name]
