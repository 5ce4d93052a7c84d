"""`kvconform manifest`."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from kvconform.cli.guard import guard, refuse

if TYPE_CHECKING:
    from kvconform.llm_args.manifest import Manifest


def manifest(
    model: Annotated[str, Argument(metavar="MODULE:CLASS", help="A pydantic model.")],
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="The manifest to update. Without it, one is printed."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Write nothing, and fail if FILE is out of date.")
    ] = False,
) -> None:
    """Build a pydantic model's manifest, and sort its changes into breaking and compatible.

    Exit status: 0 written or up to date, 1 out of date, 2 no verdict.
    """
    from kvconform.llm_args.manifest import ManifestError
    from kvconform.loading import LoadError

    if check and file is None:
        raise BadParameter("--check needs the FILE to compare with.")
    with guard():
        try:
            built = _build(model)
            if file is None:
                print(built.text(), end="")
            elif check:
                raise Exit(_check(built, file))
            else:
                _update(built, file)
        except (LoadError, ManifestError) as error:
            refuse(error)


def _build(reference: str) -> "Manifest":
    from pydantic import BaseModel

    from kvconform.llm_args.manifest import build
    from kvconform.loading import LoadError, blaming

    module, _, name = reference.partition(":")
    if not (module and name):
        raise LoadError(f"{reference!r} names no class. Write MODULE:CLASS.")
    sys.path.insert(0, str(Path.cwd()))
    with blaming(f"Loading {reference!r}"):
        found: object = import_module(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not (isinstance(found, type) and issubclass(found, BaseModel)):
            raise LoadError(f"The module {module!r} has no pydantic 2 model called {name!r}.")
        return build(found)


def _check(built: "Manifest", file: Path) -> int:
    from kvconform.llm_args.manifest import compare, load, summary

    if changes := compare(load(file), built):
        print(f"{summary(changes)}\n{file} is out of date. Run this again without --check.")
        return 1
    print(f"{file} is up to date.")
    return 0


def _update(built: "Manifest", file: Path) -> None:
    from kvconform.llm_args.manifest import compare, load, summary
    from kvconform.report.files import replace_file

    if file.exists():
        # Reading it first also keeps a mistyped FILE from being overwritten.
        if not (changes := compare(load(file), built)):
            print(f"{file} is up to date.")
            return
        print(summary(changes))
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file.resolve(), built.text())
    print(f"Wrote {file}.")
