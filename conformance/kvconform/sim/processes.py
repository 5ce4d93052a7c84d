"""Runs a function of the suite in a new interpreter, which shares nothing with this one."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar, cast

from kvconform.driver.errors import NoVerdict, Unsupported, Violation

T = TypeVar("T")


def in_another_process(function: Callable[[], T], hash_seed: int) -> T:
    """Call the function in a new process. It is pickled with its subject, and so is its result."""
    variables = {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(sys.path)}
    with TemporaryDirectory(prefix="kvconform-") as folder:
        call, result = Path(folder, "call"), Path(folder, "result")
        try:
            call.write_bytes(pickle.dumps(function))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise _cannot_pickle(error) from None
        command = [sys.executable, "-m", __name__, str(call), str(result)]
        done = subprocess.run(command, capture_output=True, env=os.environ | variables)
        if not result.exists():
            output = done.stderr.decode(errors="replace")[-2000:]
            message = "a second process with the backend has ended in the middle of the case"
            raise Violation("CALL-1", message, gist="second process", output=output)
        answer = pickle.loads(result.read_bytes())
    if isinstance(answer, Unsupported | NoVerdict):
        raise answer
    return cast(T, answer)


def _cannot_pickle(error: Exception) -> Unsupported:
    return Unsupported(f"needs an implementation that can be pickled: {error}")


def _answer(call: Path) -> object:
    try:
        function = pickle.loads(call.read_bytes())
    except (ImportError, AttributeError) as error:
        return _cannot_pickle(error)
    try:
        return function()
    except (Unsupported, NoVerdict) as error:
        return error


if __name__ == "__main__":
    _call, _result = map(Path, sys.argv[1:])
    _result.write_bytes(pickle.dumps(_answer(_call)))
