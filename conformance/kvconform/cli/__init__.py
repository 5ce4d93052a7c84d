"""The `kvconform` command. A command imports what it needs when it runs, to keep `--help` quick."""

from typing import Annotated

import typer

from kvconform import __version__
from kvconform.cli.bench import bench
from kvconform.cli.canary import canary
from kvconform.cli.compare import compare
from kvconform.cli.config import config_app
from kvconform.cli.init import init
from kvconform.cli.manifest import manifest
from kvconform.cli.merge import merge
from kvconform.cli.replay import replay
from kvconform.cli.run import run
from kvconform.cli.serve import serve
from kvconform.cli.simulate import simulate, sweep
from kvconform.cli.traits import traits

__all__ = ["main"]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run)
app.command()(replay)
app.command()(merge)
app.command()(compare)
app.command()(serve)
app.command()(init)
app.command()(canary)
app.command()(traits)
app.command()(bench)
app.command()(simulate)
app.command()(sweep)
app.command()(manifest)
app.add_typer(config_app, name="config")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvconform {__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A conformance suite for LLM KV-cache managers.

    Exit status: 0 the spec holds, 1 a violation was found, 2 no verdict.
    """


def main() -> None:
    app(prog_name="kvconform")
