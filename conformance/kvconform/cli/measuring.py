"""What `bench`, `simulate` and `sweep` share."""

import atexit
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from typer import Exit

from kvconform.cli.guard import drop_unwritable_output, refuse
from kvconform.driver.errors import NoVerdict, Violation
from kvconform.gate.arguments import UsageError
from kvconform.loading import LoadError

_STDOUT, _STDERR = 1, 2
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


@contextmanager
def measuring() -> Iterator[None]:
    """Run backends with their output on standard error, and turn errors into exit statuses."""
    # On tensors this small, torch's threads can cost a backend ten times what its work does.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        with _output_on_stderr():
            yield
    except (LoadError, NoVerdict, UsageError) as error:
        refuse(error)
    except Violation as violation:
        print(f"FAILED {violation}", file=sys.stderr)
        for name, detail in violation.finding.details.items():
            print(f"  {name:<9} {detail}", file=sys.stderr)
        raise Exit(1) from None


@contextmanager
def _output_on_stderr() -> Iterator[None]:
    """Redirect both `sys.stdout` and its descriptor, to which native code and children write."""
    stdout = sys.stdout
    stdout.flush()
    descriptor = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(descriptor, _STDOUT)
        os.close(descriptor)
        # A backend's exit handlers and C's buffers may still write as the process ends. This
        # handler is registered last, so it runs first and sends that to standard error too.
        atexit.register(_end_results)


def _end_results() -> None:
    drop_unwritable_output()
    os.dup2(_STDERR, _STDOUT)


def parse_capacity(text: str) -> int:
    if match := re.fullmatch(r"([1-9]\d{0,11})([kmg]?)", text.replace("_", "").lower()):
        return int(match[1]) * _UNITS[match[2]]
    raise NoVerdict(f"--capacity takes a number of tokens, such as 65536 or 64K, not {text!r}.")
