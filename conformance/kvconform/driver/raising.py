"""What an exception from an implementation says, and whose fault it is."""

import errno
import re
import traceback
from itertools import takewhile
from pathlib import Path

from kvconform.driver.errors import NoVerdict, Violation

_FRAMES_SHOWN = 16
_HEADING = "Traceback (most recent call last):\n"
_ADAPTERS = Path(__file__).parents[1] / "adapters"
_OF_ANOTHER_INTERFACE = AttributeError, ImportError, TypeError
_PLAIN_WORD = re.compile(r"[A-Za-z_]+[,.:;]?")
_DISK_IS_FULL = errno.ENOSPC, errno.EDQUOT


def raised(who: str, error: BaseException, **details: str) -> Violation | NoVerdict:
    """Turn an exception from `who`, a call of the protocol or a thread, into the case's ending.

    The first frame of the traceback is that of the caller, and is left out.
    """
    below = error.__traceback__ and error.__traceback__.tb_next
    frames = traceback.extract_tb(below or error.__traceback__)
    last = frames[-1]
    what = f"{type(error).__name__}: {str(error) or last.line}"
    where = f"{last.filename}:{last.lineno} in {last.name}: {last.line}"

    # A call that does not fit its callee raises in the caller's frame.
    suspects = frames if who == "create" else frames[-1:]
    engine = next(filter(None, (_engine_of(frame.filename) for frame in suspects)), None)
    if engine and (isinstance(error, _OF_ANOTHER_INTERFACE) or "values to unpack" in what):
        return NoVerdict(
            f"The built-in adapter cannot drive this release of {engine}, which is no fault of "
            f"{engine}'s. What it misses: {what}\n  at {where}"
        )
    if lack := what_the_machine_lacks(error):
        return NoVerdict(f"{lack}\n  at {where}")

    details["where"] = where
    if len(frames) > 1 or error.__cause__ or error.__context__:
        lines = traceback.format_exception(type(error), error, below, limit=-_FRAMES_SHOWN)
        details["traceback"] = "".join(line for line in lines if line != _HEADING).strip()
    gist = f"{who} raised {type(error).__name__} {leading_words(str(error))}".strip()
    return Violation("CALL-1", f"{who} raised {what}", gist=gist, **details)


def what_the_machine_lacks(error: BaseException) -> str | None:
    """A message if a failed import or a full disk has caused this error, and otherwise None."""
    for cause in error, error.__cause__ or error.__context__:
        if isinstance(cause, ImportError):
            return f"The backend cannot be judged, as an import has failed: {cause}"
        if isinstance(cause, OSError) and cause.errno in _DISK_IS_FULL:
            return f"The backend cannot be judged on this machine: {cause.strerror}."
    return None


def leading_words(message: str) -> str:
    """A backend's message up to its first number, path or quote, as those vary between runs."""
    words = takewhile(_PLAIN_WORD.fullmatch, message[:200].partition("\n")[0].split())
    return " ".join(words)


def _engine_of(file: str) -> str | None:
    """The name of the built-in adapter that this file belongs to, unless that is kvref's."""
    folder = Path(file).parent
    return folder.name if folder.parent == _ADAPTERS and folder.name != "kvref" else None
