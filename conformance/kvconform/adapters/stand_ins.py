"""Stand-ins for the packages and objects that an engine refers to, and that no case needs."""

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
        """A mock has every name already, so there is nothing to run."""


def stand_in_if_missing(package: str, **names: object) -> None:
    """If `package` is not installed, let any of its modules be imported as a mock.

    Each such module has `names` as attributes.
    """
    if package not in sys.modules and find_spec(package) is None:
        sys.meta_path.append(_Finder(package, names))


def stand_in_for_torchvision() -> None:
    """Mock torchvision if it is missing. SGLang imports it even for a model without images."""
    from transformers.utils import is_torchvision_available

    # Transformers caches this answer, so it must be asked before the mock is in place.
    if not is_torchvision_available():
        stand_in_if_missing("torchvision")
        # This module of SGLang's calls an image processor of transformers as it is imported.
        sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()


class Inert:
    """Has every attribute, and takes every call. Unlike a mock, it is fast and keeps no record."""

    def __getattr__(self, name: str) -> "Inert":
        return self

    def __call__(self, *arguments: object, **keywords: object) -> "Inert":
        return self
