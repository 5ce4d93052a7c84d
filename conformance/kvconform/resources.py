"""Finds the data that ships with the suite."""

from pathlib import Path


def shipped(path: str) -> Path:
    """A wheel has it inside the package, and a checkout at its root."""
    package = Path(__file__).parent
    return package / path if (package / path).exists() else package.parents[1] / path
