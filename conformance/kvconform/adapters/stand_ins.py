"""Answers the imports of a package that is missing, and of which little or nothing is called."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from unittest.mock import MagicMock


class _Finder:
    def __init__(self, package: str, names: Mapping[str, object]) -> None:
        self._package, self._names = package, names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == self._package
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> MagicMock:
        return MagicMock(name=spec.name, __path__=[], __spec__=spec, **self._names)

    def exec_module(self, module: ModuleType) -> None:
        """It has every name already."""


def stand_in_if_missing(package: str, **names: object) -> None:
    """Each of its modules has these names, and a mock for any other."""
    if package not in sys.modules and find_spec(package) is None:
        sys.meta_path.append(_Finder(package, names))
