"""Warnings for the operator."""

import logging
from typing import Literal, NamedTuple


class Notice(NamedTuple):
    topic: Literal["config", "overlap", "policy"]
    message: str


def log(notice: Notice) -> None:
    logging.getLogger("kvref").warning("%s", notice.message)
