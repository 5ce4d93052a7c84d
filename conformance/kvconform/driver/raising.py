"""What an exception from an implementation says, and whose fault it is."""

import traceback
from pathlib import Path

from kvconform.driver.errors import NoVerdict, Violation
from kvconform.driver.validation import brief

_FRAMES_SHOWN = 16
_HEADING = "Traceback (most recent call last):\n"
_ADAPTERS = Path(__file__).parents[1] / "adapters"
_OF_ANOTHER_INTERFACE = AttributeError, ImportError, TypeError


def explain(call: str, arguments: tuple[object, ...], error: BaseException) -> Exception:
    """The first frame of the error's traceback is the suite's."""
    below = error.__traceback__ and error.__traceback__.tb_next
    frames = traceback.extract_tb(below or error.__traceback__)
    last = frames[-1]
    what = f"{type(error).__name__}: {str(error) or last.line}"
    where = f"{last.filename}:{last.lineno} in {last.name}: {last.line}"
    # A call that does not fit its callee raises in the caller's frame.
    suspects = frames if call == "create" else frames[-1:]
    engine = next(filter(None, (_engine_of(frame.filename) for frame in suspects)), None)
    if engine and (isinstance(error, _OF_ANOTHER_INTERFACE) or "values to unpack" in what):
        return NoVerdict(
            f"The built-in adapter cannot drive this release of {engine}, which is no fault of "
            f"{engine}'s. What it misses: {what}\n  at {where}"
        )
    details = {"call": f"{call}({', '.join(map(brief, arguments))})", "where": where}
    if len(frames) > 1 or error.__cause__ or error.__context__:
        lines = traceback.format_exception(type(error), error, below, limit=-_FRAMES_SHOWN)
        details["traceback"] = "".join(line for line in lines if line != _HEADING).strip()
    return Violation("CALL-1", f"{call} raised {what}", **details)


def _engine_of(file: str) -> str | None:
    """The name of the built-in adapter that this file belongs to, unless that is kvref's."""
    folder = Path(file).parent
    return folder.name if folder.parent == _ADAPTERS and folder.name != "kvref" else None
