"""Manifests of pydantic models, and what a difference between two means to users."""

from kvconform.llm_args.manifest.build import build
from kvconform.llm_args.manifest.compare import compare, summary
from kvconform.llm_args.manifest.format import (
    Manifest,
    ManifestError,
    Row,
    golden,
    load,
    type_atoms,
)

__all__ = [
    "Manifest",
    "ManifestError",
    "Row",
    "build",
    "compare",
    "golden",
    "load",
    "summary",
    "type_atoms",
]
