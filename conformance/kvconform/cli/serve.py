"""`kvconform serve`."""

import sys

from typer import Exit

from kvconform.cli import options
from kvconform.cli.guard import NO_VERDICT, guard


def serve(impl: options.Impl = "kvref") -> None:
    """Answer JSON lines on standard input, as a program for `run --impl=process`."""
    with guard():
        from kvconform.loading import LoadError
        from kvconform.process.peer import MalformedError
        from kvconform.process.server import Server

        try:
            Server(impl).serve()
        except (LoadError, MalformedError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise Exit(NO_VERDICT) from None
