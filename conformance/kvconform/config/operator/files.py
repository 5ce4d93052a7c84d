"""Reading a file in the encoding that it has, and replacing it in the same one."""

import codecs
import contextlib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kvconform.config.operator.findings import MAX_BYTES, FileError, NoVerdictError

# With or without a byte-order mark, as in section 5.2 of YAML 1.2. UTF-32 must be tried first.
_WIDE_ENCODINGS = {
    "utf-32-le": rb"\xff\xfe\0\0|[^\0]\0\0\0",
    "utf-32-be": rb"\0\0\xfe\xff|\0\0\0[^\0]",
    "utf-16-le": rb"\xff\xfe|[^\0]\0",
    "utf-16-be": rb"\xfe\xff|\0[^\0]",
}
_BOM = codecs.BOM_UTF8.decode()


@dataclass(frozen=True)
class TextFile:
    path: Path
    text: str
    encoding: str
    bom: str

    def encode(self, text: str) -> bytes:
        return (self.bom + text).encode(self.encoding)


def read_file(path: Path) -> TextFile:
    data = _read_bytes(path)
    matches = (name for name, start in _WIDE_ENCODINGS.items() if re.match(start, data))
    encoding = next(matches, "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FileError(
            f"Byte 0x{data[error.start]:02X} is not valid {encoding.upper()}. "
            "Save the file as UTF-8.",
            line,
        ) from None
    bom = _BOM if text.startswith(_BOM) else ""
    return TextFile(path, text.removeprefix(bom), encoding, bom)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise NoVerdictError(f"Cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise NoVerdictError(f"The file is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return data


def replace_file(file: TextFile, text: str) -> None:
    """Readers see the old content or the new, never a part. A symbolic link stays a link."""
    try:
        _replace(file.path.resolve(), file.encode(file.text), file.encode(text))
    except OSError as error:
        raise NoVerdictError(f"Cannot write the file: {error.strerror}.") from None


def _replace(target: Path, old: bytes, new: bytes) -> None:
    if not target.is_file():
        raise NoVerdictError("Cannot write the file: it is not a regular file.")
    status = target.stat()
    # Renaming over a file needs no permission on it, so the mode would otherwise go unheeded.
    if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
        raise NoVerdictError("Cannot write the file: it is read-only.")
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".kvconform-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(new)
            stream.flush()
            os.fsync(descriptor)
        _copy_owner(status, draft)
        draft.chmod(stat.S_IMODE(status.st_mode))
        if _read_bytes(target) != old:
            raise NoVerdictError("The file changed while it was being migrated. Run again.")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_owner(status: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        # Apart, because a user who may not give a file away may still set its group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
