"""From an `--impl` name to the object that it stands for."""

import difflib
import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from kvconform.protocol import Implementation

ENTRY_POINT_GROUP = "kvconform.implementations"
ATTRIBUTE = "kvconform_implementation"
SUBMODULE = "kvconform_adapter"

BUILT_IN = {
    "kvref": "kvref",
    "lmdeploy": "lmdeploy",
    "mlx-lm": "mlx_lm",
    "process": "kvconform.process",
    "sglang": "sglang",
    "tokenspeed": "tokenspeed_scheduler",
    "transformers": "transformers",
    "vllm": "vllm",
}
"""The package that each built-in name needs. If that package has an adapter of its own, it is used
in place of the one in `kvconform.adapters`."""


class LoadError(Exception):
    """The implementation cannot be tested. The message is meant for its author."""


def is_address(impl: str) -> bool:
    """Whether this `--impl` value names a running server, and not something to import."""
    return impl.lower().startswith(("http://", "https://"))


def without_secrets(impl: str) -> str:
    """Remove the user, password and query from an address. Any other name is kept as it is."""
    return re.sub(r"(?s)(?<=://).*@|[?#].*", "", impl) if is_address(impl) else impl


def load_implementation(name: str) -> "Implementation":
    """Import the implementation that `--impl=NAME` would test, or raise `LoadError`.

    NAME is, in this order: `module:attribute`; an entry point in the group
    `kvconform.implementations`; a module that has `kvconform_implementation`, in its submodule
    `kvconform_adapter` or itself; a built-in adapter. The current folder becomes importable.
    """
    if is_address(name):
        raise LoadError("This command needs an adapter. Only `run` and `replay` take an address.")
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", name):
        raise LoadError(f"If {name!r} is a server, write --impl=http://{name}.")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    with blaming(f"Loading {name!r}"):
        return _vet(name, _find(name))


@contextmanager
def blaming(action: str) -> Iterator[None]:
    """Turn whatever an adapter raises, `SystemExit` and pytest's skips too, into `LoadError`."""
    try:
        yield
    except (LoadError, KeyboardInterrupt):
        raise
    except BaseException as error:
        lines = [f"{action} raised {type(error).__name__}: {error}"]
        lines += [
            f"  at {frame.filename}:{frame.lineno} in {frame.name}"
            for frame in reversed(traceback.extract_tb(error.__traceback__))
            if not _is_plumbing(frame.filename)
        ][:5]
        raise LoadError("\n".join(lines)) from error


def _is_plumbing(filename: str) -> bool:
    path = Path(filename)
    return (
        filename == __file__
        or filename.startswith("<frozen")
        or path.name == "contextlib.py"
        or path.parent.name in ("importlib", "_pytest")
        or path.is_relative_to(Path(__file__).with_name("driver"))
    )


def _find(name: str) -> object:
    if ":" in name:
        return _from_reference(name)
    if (target := _entry_point(name)) is not None:
        if ":" in target:
            return _from_reference(target)
        module = importlib.import_module(target)
        return getattr(module, ATTRIBUTE, module)

    spec = _locate(name)
    if spec is not None and _has_adapter_submodule(spec):
        return _exported_by(f"{name}.{SUBMODULE}")
    if name in BUILT_IN and not _exports(spec):
        return _from_backend(name)
    if spec is None:
        raise LoadError(
            f"Cannot find {name!r}: it is not an installed package, a module in {Path.cwd()}, "
            f"an entry point in {ENTRY_POINT_GROUP} or a built-in ({', '.join(BUILT_IN)}). "
            f"This is {sys.executable}."
        )
    return _exported_by(name)


def _from_reference(reference: str) -> object:
    module, _, attribute = reference.partition(":")
    if _locate(module) is None:
        raise LoadError(f"Cannot find the module {module!r}, which {reference!r} names.")
    found: object = importlib.import_module(module)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise LoadError(f"The module {module!r} has no attribute {attribute!r}.")
        found = getattr(found, part)
    return found


def _entry_point(name: str) -> str | None:
    from importlib.metadata import entry_points  # Slow to import, and `--help` comes this way.

    targets = {
        f"{point.module}:{point.attr}" if point.attr else point.module
        for point in entry_points(group=ENTRY_POINT_GROUP, name=name)
    }
    if len(targets) > 1:
        choices = " or ".join(f"--impl={target}" for target in sorted(targets))
        raise LoadError(f"Several packages register {name!r}. Choose one: {choices}.")
    return next(iter(targets), None)


def _from_backend(name: str) -> object:
    spec = _locate(package := BUILT_IN[name])
    # A folder that merely has the backend's name is found as a package without an origin.
    if spec is None or spec.origin is None:
        raise LoadError(
            f"The package {package!r} is not installed. Install it with "
            f"`pip install {package.replace('_', '-')}`. In a checkout of kvconform, "
            f"`nox -s backends -- {name}` makes a smaller install for the CPU and runs it."
        )
    if _exports(spec):
        return _exported_by(package)
    with blaming(f"The built-in adapter cannot drive this install of {name}. Importing it"):
        return _exported_by(f"kvconform.adapters.{name.replace('-', '_')}")


def _exports(spec: ModuleSpec | None) -> bool:
    if spec is None or spec.origin is None:
        return False
    # Reading beats importing: our adapter may have to set things up before its backend loads.
    source, pattern = Path(spec.origin), rf"{ATTRIBUTE}|import \*".encode()
    if source.suffix == ".py" and source.is_file() and not re.search(pattern, source.read_bytes()):
        return False
    return hasattr(importlib.import_module(spec.name), ATTRIBUTE)


def _locate(module: str) -> ModuleSpec | None:
    if not all(part and not set(part) & set("/\\ ") for part in module.split(".")):
        raise LoadError(
            f"{module!r} is not a module name. Write --impl=package or --impl=module:attribute."
        )
    parent = module.rpartition(".")[0]
    if parent:
        above = _locate(parent)
        if above is None or above.submodule_search_locations is None:
            return None
    return importlib.util.find_spec(module)


def _has_adapter_submodule(spec: ModuleSpec) -> bool:
    finders = map(pkgutil.get_importer, spec.submodule_search_locations or ())
    return any(finder and finder.find_spec(f"{spec.name}.{SUBMODULE}") for finder in finders)


def _exported_by(name: str) -> object:
    module = importlib.import_module(name)
    if not hasattr(module, ATTRIBUTE):
        where = getattr(module, "__file__", None) or "a folder with no __init__.py"
        nor = "" if name.endswith(SUBMODULE) else f", and no submodule {SUBMODULE}"
        raise LoadError(f"The module {name!r} ({where}) has no {ATTRIBUTE}{nor}.")
    return getattr(module, ATTRIBUTE)


def _vet(name: str, found: object) -> "Implementation":
    if isinstance(found, type):
        raise LoadError(
            f"{name!r} gives the class {found.__name__}, not an instance of it. "
            f"Write `{ATTRIBUTE} = {found.__name__}()`."
        )
    missing = [
        signature
        for method, signature in (("declare", "declare(options)"), ("create", "create(setup)"))
        if not callable(getattr(found, method, None))
    ]
    if missing:
        kind = "a module" if isinstance(found, ModuleType) else f"a {type(found).__name__} object"
        raise LoadError(f"{name!r} gives {kind}, which lacks {' and '.join(missing)}.")
    return cast("Implementation", found)


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name most like this one."""
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0)
    return f"The nearest is {folded[matches[0]]!r}." if matches else "There are none."
