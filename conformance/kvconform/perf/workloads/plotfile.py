"""The file of a sweep's plot. It replaces only an earlier plot, and only once it is complete."""

import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from kvconform.driver.errors import NoVerdict

CREATOR = "kvconform sweep"
"""Stands in the metadata of each plot."""

_LARGEST_PLOT = 2**24
_CREATOR = CREATOR.encode()
# These match only a file's own metadata. A document that embeds a plot has the name elsewhere.
_MARKS = {
    ".svg": rb"\A.{0,1000}<dc:title>%b</dc:title>" % _CREATOR,
    ".png": rb"\A\x89PNG.{0,200}tEXtCreator\0%b" % _CREATOR,
    ".pdf": rb"/Creator \(%b\)[^>]*>>\s*endobj\s*xref" % _CREATOR,
}


def check_plot_file(path: Path) -> None:
    """Raises `NoVerdict` unless a plot may be written there."""
    if path.suffix not in _MARKS:
        raise NoVerdict(f"cannot write a plot to {path}: its name must end in .svg, .png or .pdf.")
    if not path.parent.is_dir():
        raise NoVerdict(f"cannot write a plot to {path}: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK):
        raise NoVerdict(f"cannot write a plot to {path}: the folder {path.parent} is read-only.")
    if path.exists() and not _is_plot(path):
        raise NoVerdict(
            f"{path} exists, and is not marked as a plot by `kvconform sweep`. "
            "Delete it, or choose another name."
        )


def write_plot_file(path: Path, picture: bytes) -> None:
    check_plot_file(path)  # A file may have been put there while the sweep ran.
    target = path.resolve()  # A link stays a link.
    try:
        with TemporaryDirectory(prefix=".kvconform-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.write_bytes(picture)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise NoVerdict(f"cannot write a plot to {path}: {error.strerror}.") from None


def _is_plot(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_PLOT:
        return False
    return re.search(_MARKS[path.suffix], path.read_bytes(), re.DOTALL) is not None
