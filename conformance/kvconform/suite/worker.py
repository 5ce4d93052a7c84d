"""An xdist worker's side of a run."""

import os
import pickle
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from kvconform.driver.threads import exit_on_thread_errors
from kvconform.gate.arguments import Arguments
from kvconform.gate.expectations import Gate
from kvconform.gate.messages import (
    AtBreakpoint,
    Ended,
    Failing,
    Finished,
    LoadFailed,
    Message,
    Started,
)
from kvconform.gate.ownership import baseline_for
from kvconform.gate.selection import select
from kvconform.suite.executor import Executor
from kvconform.suite.isolation import (
    OUTPUT_BYTES,
    Surroundings,
    deadline,
    isolate,
    send_output_to,
    tail,
)
from kvconform.suite.names import RUN_FOLDER

if TYPE_CHECKING:
    from execnet import Channel


def start_worker(config: pytest.Config, assignment: bytes, channel: "Channel") -> Executor:
    arguments: Arguments
    surroundings: Surroundings | None
    arguments, surroundings = pickle.loads(assignment)
    sender = _Sender(channel)
    stacks = sys.__stderr__
    if surroundings:
        isolate(surroundings)
        stacks = surroundings.stacks.open("w")
    if surroundings and RUN_FOLDER in os.environ:
        _serve_kvconform_run(arguments, surroundings, sender)

    assert stacks
    baseline = baseline_for(arguments)
    selected, gate = select(arguments, baseline), Gate(baseline, arguments.required)
    return Executor(config, arguments, selected, gate, sender.send, partial(deadline, stacks))


class _Sender:
    """Sends messages to the controller, with what was printed wherever something went wrong."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self.output: Path | None = None

    def send(self, message: Message) -> None:
        if self.output and isinstance(message, Started):
            os.truncate(self.output, 0)
        if isinstance(message, Ended):
            exit_on_thread_errors()  # Python will now wait for the backend's threads.
        self._channel.send(pickle.dumps(self._with_output(message)))

    def hand_over(self, *_: object, **__: object) -> NoReturn:
        """In place of `breakpoint()`, as a worker has no terminal."""
        self.send(AtBreakpoint())
        self._channel.close()
        os._exit(0)

    def _with_output(self, message: Message) -> Message:
        if self.output is None:
            return message
        match message:
            case LoadFailed(text):
                return LoadFailed(f"{text}\n{tail(self.output, OUTPUT_BYTES)}".strip())
            case Failing(result) | Finished(result) if result.outcome in ("failed", "error"):
                return replace(message, output=tail(self.output, OUTPUT_BYTES))
            case Ended(results=[_, *_]):
                return replace(message, output=tail(self.output, OUTPUT_BYTES))
        return message


def _serve_kvconform_run(arguments: Arguments, surroundings: Surroundings, sender: _Sender) -> None:
    """Set the worker up for `kvconform run`, which has turned pytest's own capturing off."""
    os.chdir(os.environ.pop(RUN_FOLDER))
    del os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    if arguments.captures:
        sender.output = surroundings.output
        send_output_to(os.open(surroundings.output, os.O_WRONLY | os.O_APPEND))
    else:
        send_output_to(sys.stderr.fileno())  # xdist has taken standard output for itself.
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = sender.hand_over
