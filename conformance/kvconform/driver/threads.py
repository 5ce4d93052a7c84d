"""Exceptions that end a thread of the backend. No call raises them, so they are watched for."""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from kvconform.driver.errors import NoVerdict, Violation
from kvconform.driver.raising import raised


@contextmanager
def thread_errors() -> Iterator[list[Violation | NoVerdict]]:
    """Collect the errors of threads in a list. If uses are nested, only the innermost gets them."""
    errors: list[Violation | NoVerdict] = []

    def note(ending: threading.ExceptHookArgs) -> None:
        if error := _error_of(ending):
            errors.append(raised("a thread", error))

    earlier_hook, threading.excepthook = threading.excepthook, note
    try:
        yield errors
    finally:
        threading.excepthook = earlier_hook


def exit_on_thread_errors() -> None:
    """End the process with status 1 when a thread raises, where it cannot be reported otherwise."""

    def exit_at_once(ending: threading.ExceptHookArgs) -> None:
        if error := _error_of(ending):
            traceback.print_exception(error)
            os._exit(1)

    threading.excepthook = exit_at_once


def _error_of(ending: threading.ExceptHookArgs) -> BaseException | None:
    """The thread's exception, or None for a plain `sys.exit()`, which is a normal ending."""
    error = ending.exc_value
    return None if isinstance(error, SystemExit) and not error.code else error
