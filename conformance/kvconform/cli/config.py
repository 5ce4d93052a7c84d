"""`kvconform config check` and `kvconform config migrate`."""

import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from kvconform.cli.execute import NO_VERDICT

__all__ = ["config_app"]

config_app = Typer(
    help="Check and update the KV-cache settings in YAML or JSON files.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Files = Annotated[list[str], Argument(metavar="FILE...", help="YAML or JSON.")]


@config_app.command()
def check(
    files: Files,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    allow_unknown: Annotated[
        bool, Option("--allow-unknown", help="Only warn of unknown keys. Renamed ones still fail.")
    ] = False,
    skip_host_checks: Annotated[
        bool, Option("--skip-host-checks", help="Do not require disk_cache_path to exist here.")
    ] = False,
) -> None:
    """Find each kv_cache_config and report its problems.

    Exit status: 0 valid, 1 an error was found, 2 no verdict.
    """
    with _guarded():
        from kvconform.config.operator.commands import check_files

        status = check_files(
            files, as_json=as_json, allow_unknown=allow_unknown, check_host=not skip_host_checks
        )
    raise Exit(status)


@config_app.command()
def migrate(
    files: Files,
    write: Annotated[bool, Option("--write", help="Replace the files.")] = False,
) -> None:
    """Show a diff that brings renamed keys up to date.

    Exit status: 0 done or nothing to do, 1 refused, 2 a file could not be read or written.
    """
    with _guarded():
        from kvconform.config.operator.commands import migrate_files

        status = migrate_files(files, write=write)
    raise Exit(status)


@contextmanager
def _guarded() -> Iterator[None]:
    """Left to themselves, Python and Typer would exit with 1, which blames the file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        print(f"error: Cannot write the output: {error.strerror}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise Exit(NO_VERDICT) from None
    except Exception:
        traceback.print_exc()
        print("error: This is a fault of kvconform, not of the file.", file=sys.stderr)
        raise Exit(NO_VERDICT) from None
