"""`kvconform config check` and `kvconform config migrate`."""

from typing import Annotated

from packaging.version import Version
from typer import Argument, BadParameter, Exit, Option, Typer

from kvconform.cli import options
from kvconform.cli.guard import guard

config_app = Typer(
    help="Check and update the KV-cache settings in YAML or JSON files.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Files = Annotated[list[str], Argument(metavar="FILE...", help="YAML or JSON.")]


def _release(text: str) -> Version:
    from kvconform.llm_args.operator.releases import parse_release

    try:
        return parse_release(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


Release = Annotated[
    Version | None,
    Option(
        "--release",
        metavar="VERSION",
        parser=_release,
        help="The release of TensorRT-LLM that is to read the files, such as 1.2.1 or 1.3.0rc24.",
    ),
]


@config_app.command()
def check(
    files: Files,
    release: Release = None,
    as_json: options.Json = False,
    allow_unknown: Annotated[
        bool, Option("--allow-unknown", help="Only warn of keys that no known release has.")
    ] = False,
    skip_host_checks: Annotated[
        bool, Option("--skip-host-checks", help="Do not require disk_cache_path to exist here.")
    ] = False,
    skip_unrelated: Annotated[
        bool, Option("--skip-unrelated", help="Pass over files that name no KV-cache settings.")
    ] = False,
) -> None:
    """Find each kv_cache_config and report its problems.

    Exit status: 0 no error was found, 1 an error was found, 2 something could not be checked.
    """
    with guard():
        from kvconform.llm_args.operator.commands import check_files

        status = check_files(
            files,
            as_json=as_json,
            allow_unknown=allow_unknown,
            check_host=not skip_host_checks,
            skip_unrelated=skip_unrelated,
            release=release,
        )
    raise Exit(status)


@config_app.command()
def migrate(
    files: Files,
    release: Release = None,
    write: Annotated[bool, Option("--write", help="Replace the files.")] = False,
) -> None:
    """Show a diff that brings renamed keys up to date, or into line with one release.

    Exit status: 0 done or nothing to do, 1 refused, 2 a file could not be read or written.
    """
    with guard():
        from kvconform.llm_args.operator.commands import migrate_files

        status = migrate_files(files, write=write, release=release)
    raise Exit(status)
