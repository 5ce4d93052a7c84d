"""The virtual environments that the nox sessions install under `.nox/`."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class Environment:
    """A venv under `.nox/` that has torch. It is kept until what it was made from changes."""

    def __init__(self, session: nox.Session, name: str, base: str, linked: Sequence[Path]) -> None:
        self._session = session
        self._folder = ROOT / ".nox" / name
        self.python = self._folder / "bin" / "python"

        # What pip leaves out depends on what the linked folders hold.
        packages = sorted(str(info) for folder in linked for info in folder.glob("*.dist-info"))
        ready = self._stamp("made", os.path.realpath(base), str(ROOT), TORCH, *packages)
        if not (ready.exists() and self.python.exists()):
            session.run(base, "-m", "venv", "--clear", str(self._folder))
            self._link(linked)
            self._ensure_torch()
            ready.touch()

    def install(self, *arguments: str) -> None:
        done = self._stamp("installed", (ROOT / "pyproject.toml").read_text("utf-8"), *arguments)
        if not done.exists():
            self._pip_install(*arguments)
            done.touch()

    def install_apart(self, *packages: str) -> Path:
        """Install packages without their dependencies, and return their folder for `PYTHONPATH`."""
        folder = self._folder / "apart" / digest(*packages)
        self.install("--no-deps", "--upgrade", f"--target={folder}", *packages)
        return folder

    def _stamp(self, kind: str, *inputs: str) -> Path:
        return self._folder / f".{kind}-{digest(*inputs)}"

    def _link(self, folders: Sequence[Path]) -> None:
        # `addsitedir` also follows the caller's own .pth files, and so their editable installs.
        # Files are read in the order of their names, which keeps this checkout in front.
        lines = [f"import site; site.addsitedir({str(folder)!a})\n" for folder in folders]
        own = Path(ask(self.python, "site.getsitepackages()")[0])
        (own / "zz-caller.pth").write_text("".join(lines))

    def _ensure_torch(self) -> None:
        """Install torch before anything asks for it: on Linux, PyPI's is gigabytes of CUDA."""
        if ask(self.python, "[spec.name for spec in [util.find_spec('torch')] if spec]"):
            return
        if sys.platform == "linux":
            for source in ([], ["--index-url", TORCH_CPU_INDEX]):
                command = [str(self.python), "-m", "pip", "install", "--no-deps", *source]
                self._session.log(f"Looking for {TORCH}+cpu {shlex.join(source)}")
                found = subprocess.run([*command, f"{TORCH}+cpu"], capture_output=True, check=False)
                if found.returncode == 0:
                    return
            self._session.warn("No CPU build of torch is in reach. The default one may be large.")
        self._pip_install(TORCH)

    def _pip_install(self, *arguments: str) -> None:
        self._session.run(self.python, "-m", "pip", "install", *arguments, silent=True)


def project_environment(session: nox.Session, extra: str | None = None) -> Environment:
    """The project, editable, on top of the packages of whoever called nox."""
    caller = caller_python()
    folders = ask(
        caller,
        "site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])",
    )
    name = "project-" + digest(*folders)
    environment = Environment(session, name, caller, linked=[Path(folder) for folder in folders])
    environment.install("-e", f"{ROOT}[{extra}]" if extra else str(ROOT))
    return environment


def caller_python() -> str:
    """The interpreter of the active environment, or else the one that runs nox."""
    active = os.environ.get("VIRTUAL_ENV")
    if active is None and os.environ.get("CONDA_DEFAULT_ENV", "base") != "base":
        active = os.environ.get("CONDA_PREFIX")
    if active and (python := Path(active, "bin", "python")).exists():
        return str(python)
    return sys.executable


def ask(python: str | Path, expression: str) -> list[str]:
    """The value of an expression in another interpreter."""
    program = f"import json, site; from importlib import util; print(json.dumps({expression}))"
    answer = subprocess.run([python, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    return list(json.loads(answer.stdout.splitlines()[-1]))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]
