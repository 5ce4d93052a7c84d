"""Finds the data that ships with the suite."""

from pathlib import Path


def shipped(path: str) -> Path:
    """Find a data file or folder: inside the package in a wheel, and at the root in a checkout."""
    package = Path(__file__).parent
    return package / path if (package / path).exists() else package.parents[1] / path
