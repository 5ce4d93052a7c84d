"""The last line of defence for the exit status: 1 is only ever a finding."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from typer import Exit

_NO_VERDICT = 2


def refuse(why: object) -> NoReturn:
    print(f"error: {why}", file=sys.stderr)
    raise Exit(_NO_VERDICT)


@contextmanager
def guard() -> Iterator[None]:
    """Turn any unexpected error into exit status 2. Python and Typer would exit with 1."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
        return
    except Exit:
        raise
    except KeyboardInterrupt:
        message = "The run was interrupted."
    except OSError as error:
        message = str(error)
        drop_unwritable_output()
    except Exception:
        traceback.print_exc()
        message = "This is a fault of kvconform, not of what it was given."
    refuse(message)


def drop_unwritable_output() -> None:
    """Discard output that cannot be written. Python would retry on exit, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
