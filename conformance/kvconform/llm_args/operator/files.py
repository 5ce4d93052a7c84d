"""Reading a file in the encoding that it has, and replacing it in the same one."""

import codecs
import contextlib
import json
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kvconform.jsonfiles import lines_before, why_undecodable
from kvconform.llm_args.operator.findings import MAX_BYTES, FileError, NoVerdictError
from kvconform.llm_args.operator.names import block_meant_by

_BIG_ENDIAN = {codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF32_BE: "utf-32-be"}
_CACHE_WORDS = re.compile(rb"kv[-_ ]?(cache|connector)[-_ ]?conf")
_WORD = re.compile(rb"[\w-]{10,32}")
_OVERLAP = 32


@dataclass(frozen=True)
class TextFile:
    path: Path
    data: bytes
    text: str

    @property
    def encoding(self) -> str:
        return json.detect_encoding(self.data)

    @property
    def bom(self) -> str:
        return "\ufeff" if self.encode("") else ""

    def encode(self, text: str) -> bytes:
        """Python would write a byte-order mark in the machine's order, not in the file's."""
        mark = self.data[: len("".encode(self.encoding))]
        return mark + text.encode(_BIG_ENDIAN.get(mark, self.encoding)).removeprefix(mark)


def read_file(path: Path) -> TextFile:
    data = _read_bytes(path)
    try:
        # YAML 1.2 has the encodings of JSON: UTF-8, 16 and 32, with or without a byte-order mark.
        return TextFile(path, data, data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise FileError(why_undecodable(error), lines_before(error) + 1) from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise NoVerdictError(f"Cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise NoVerdictError(f"The file is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return data


def is_unrelated(path: Path) -> bool:
    """Whether a file of any size or encoding names no block, even misspelt.

    A pipe can be read only once, so it is left for the check and counts as related.
    """
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                seen = b""
                while chunk := stream.read(MAX_BYTES):
                    seen = seen[-_OVERLAP:] + chunk.replace(b"\0", b"").lower()
                    if _names_block(seen):
                        return False
            return True
    return False


def _names_block(data: bytes) -> bool:
    if _CACHE_WORDS.search(data):
        return True
    return any(block_meant_by(word.decode()) for word in set(_WORD.findall(data)))


def replace_file(file: TextFile, text: str) -> None:
    """Readers see the old content or the new, never a part. A symbolic link stays a link."""
    try:
        _replace(file.path.resolve(), file.data, file.encode(text))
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
        # Unlike chmod, this keeps access control lists. It also copies the times, so renew those.
        shutil.copystat(target, draft)
        os.utime(draft)
        if _read_bytes(target) != old:
            raise NoVerdictError("The file changed while it was being migrated. Run again.")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_owner(status: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        # Two calls, because a user who may not give a file away may still set its group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
