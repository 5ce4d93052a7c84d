import sys
from importlib.util import find_spec

import nox


@nox.session(venv_backend="none")
def conformance(session: nox.Session) -> None:
    """Run kvconform on mypkg, in the environment that has both. Arguments are passed on."""
    command = [sys.executable, "-m", "kvconform"] if find_spec("kvconform") else ["kvconform"]
    gate = ["--impl=mypkg", "--baseline=kvconform-baseline.json"]
    session.run(*command, "run", *gate, *session.posargs, external=True)
