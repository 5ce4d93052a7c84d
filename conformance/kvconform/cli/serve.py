"""`kvconform serve`."""

from kvconform.cli import options
from kvconform.cli.guard import guard, refuse


def serve(impl: options.Impl = "kvref") -> None:
    """Answer JSON lines on standard input, as a program for `run --impl=process`."""
    with guard():
        from kvconform.loading import LoadError
        from kvconform.process.peer import MalformedError
        from kvconform.process.server import Server

        try:
            Server(impl).serve()
        except (LoadError, MalformedError) as error:
            refuse(error)
