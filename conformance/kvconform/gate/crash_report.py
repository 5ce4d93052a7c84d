"""Says how a worker died, from its exit status and what faulthandler wrote."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from kvconform.gate.messages import Died

FRAME = re.compile(r'^  File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)$', re.MULTILINE)
FRAMES_SHOWN = 8


@dataclass(frozen=True)
class Cause:
    timed_out: bool
    ending: str
    """Completes "The process ..."."""
    frames: list[str]
    """Where the process was, innermost frame first."""


def cause_of(death: Died) -> Cause:
    return Cause(death.stacks.startswith("Timeout ("), _ending(death.status), _frames(death.stacks))


def _ending(status: int | None) -> str:
    if status is None:
        return "was lost"
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _frames(stacks: str) -> list[str]:
    """The frames of the thread that ran the adapter, up to where the worker called it."""
    threads = [frames for text in stacks.split("\n\n") if (frames := FRAME.findall(text))]
    if not threads:
        return []
    shown = []
    # The main thread is dumped last.
    for file, line, function in threads[-1]:
        if Path(file).parent == Path(__file__).parents[1] / "suite":
            break
        if not file.startswith("<frozen"):
            shown.append(f"{file}:{line} in {function}")
    return shown[:FRAMES_SHOWN]
