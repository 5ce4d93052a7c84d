"""Annotations for the values that a type alone does not describe.

A plain `int` in an answer is a count, so it is at least 0. A plain `bool` is `True` or `False`.
"""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class AtLeast:
    least: int | None


Positive = Annotated[int, AtLeast(1)]
Signed = Annotated[int, AtLeast(None)]
Truthy = Annotated[bool, "In Python, any value. Only its truth is used."]
