"""`kvconform init`."""

import keyword
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from kvconform.cli.guard import guard, refuse
from kvconform.resources import shipped

_FILES = {
    "{package}/paged_cache.py": "examples/naivekv/naivekv/paged_cache.py",
    "{package}/kvconform_adapter.py": "examples/naivekv/naivekv/kvconform_adapter.py",
    "kvconform-baseline.json": "examples/ci/kvconform-baseline.json",
    ".github/workflows/conformance.yml": "examples/ci/conformance.yml",
    "noxfile.py": "examples/ci/noxfile.py",
}
_TAKEN = {"kvconform", "kvref", "numpy", "torch", "pytest", "nox", *sys.stdlib_module_names}


@guard()
def init(
    name: Annotated[str, Argument(help="Your package. It is made if it is not here.")],
) -> None:
    """Write an adapter around a small working manager, a baseline, a workflow and a nox session.

    Files that exist are kept as they are.
    """
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        refuse(f"{name!r} cannot be imported. Give a package's name, such as my_cache.")
    if name in _TAKEN or Path(f"{name}.py").exists():
        refuse(f"A package called {name!r} would hide the module of that name. Choose another.")
    in_src = Path("src", name).is_dir() and not Path(name).is_dir()
    package = f"src/{name}" if in_src else name
    contents = {f"{package}/__init__.py": ""}
    for target, source in _FILES.items():
        example = shipped(source).read_text("utf-8")
        contents[target.format(package=package)] = re.sub("mypkg|naivekv", name, example)
    for target, text in contents.items():
        if _create(Path(target), text):
            echo(f"wrote {target}")
        elif target == "noxfile.py" and b"kvconform" not in Path(target).read_bytes():
            echo(f"kept  {target}. Add this session to it:\n\n{text}")
        else:
            echo(f"kept  {target}")
    install = "install your package, then " if in_src else ""
    echo(f"\nNext, {install}run: kvconform run --impl={name} --baseline=kvconform-baseline.json")
    echo(
        f"Then put your own manager in the place of PagedCache, in {package}/kvconform_adapter.py."
    )
    echo("The workflow installs kvconform from the repository variable KVCONFORM_SOURCE.")


def _create(path: Path, text: str) -> bool:
    if path.exists() or path.is_symlink():
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        refuse(f"Cannot write {path}: {error.strerror}.")
    return True
