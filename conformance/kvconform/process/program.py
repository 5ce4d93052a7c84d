"""The program under test, as a child process that shares the suite's standard error."""

import os
import select
import shlex
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from subprocess import PIPE
from typing import IO, Any, cast

from pydantic import ValidationError

from kvconform.driver.errors import Violation
from kvconform.driver.forms import first_problem
from kvconform.driver.raising import leading_words
from kvconform.loading import LoadError
from kvconform.process.messages import MAX_LINE_BYTES, TO_SUITE, Call
from kvconform.process.peer import MalformedError, Message, Peer, RemoteError
from kvconform.protocol import Connector

_LINES_SHOWN, _BYTES_SHOWN = 4, 300
_SLOW_MILLISECONDS = 1000
_ENDING_MILLISECONDS = 10
_EXIT_SECONDS = 1


class Program(Peer):
    def __init__(self, command: str) -> None:
        super().__init__()
        self.connectors: dict[int, Connector] = {}
        """The suite's connectors, by the number of their manager."""
        self._exchange: deque[tuple[str, bytes]] = deque(maxlen=_LINES_SHOWN)
        self._unread = bytearray()
        try:
            words = shlex.split(command) or [""]
            self._process = subprocess.Popen(
                words, bufsize=0, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot start {command!r}: {error}") from None
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        self.stop = weakref.finalize(self, _stop, self._process, self._input, self._output)

    def call(self, call: Call, arguments: Mapping[str, Any], **envelope: object) -> Any:
        """Call the program, and raise a `Violation` if it fails, ends or sends a malformed line.

        After a malformed line the two ends are out of step for good, so the program is stopped.
        """
        if not self.stop.alive:
            raise Violation("CALL-1", f"the program had ended before {call.name}")
        try:
            return super().call(call, arguments, **envelope)
        except RemoteError as error:
            clause, message = "CALL-1", f"{call.name} failed: {error}"
            gist = f"{call.name} failed {leading_words(str(error))}".strip()
        except MalformedError as error:
            self.stop()
            clause, message = "CALL-2", f"{call.name} got a malformed answer: {error}"
            gist = call.name
        except (EOFError, BrokenPipeError):
            self.stop()
            clause, message = "CALL-1", f"the program ended during {call.name} ({self._ending()})"
            gist = f"{call.name}, {self._ending()}"
        raise Violation(clause, message, gist=gist, exchange=self._last_lines())

    def finish(self, seconds: float) -> None:
        """Close the program's input, and require it to exit with status 0.

        A sanitizer reports its leaks only at that exit.
        """
        self._input.close()
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            # What it still prints is read, so that it does not block on a full pipe.
            if self._poll.poll(_ENDING_MILLISECONDS) and not self._output.read(2**16):
                time.sleep(_ENDING_MILLISECONDS / 1000)
        status = self._process.poll()
        self.stop()
        if status is None:
            message = f"the program still ran {seconds:g} s after the end of its input"
            raise Violation("CALL-1", message, gist="no exit")
        if status != 0:
            message = f"the program ended badly at the end of its input ({self._ending()})"
            raise Violation("CALL-1", message, gist=self._ending())

    def carry_out(self, message: Message) -> object:
        hook, manager = TO_SUITE.get(str(message["call"])), message.get("manager")
        if hook is None or not isinstance(manager, int) or manager not in self.connectors:
            raise MalformedError("a program calls only the hooks of a manager's connector")
        try:
            arguments = hook.read_arguments(message.get("args"))
        except ValidationError as error:
            problem, _ = first_problem(error, "args")
            raise MalformedError(problem) from None
        try:
            return getattr(self.connectors[manager], hook.name)(*arguments)
        except Exception as error:
            raise MalformedError(f"the connector cannot take {hook.name}: {error!r}") from None

    def send(self, line: bytes) -> None:
        self._exchange.append((">", line))
        while line:
            line = line[self._input.write(line) :]

    def receive(self) -> bytes:
        unread, searched, has_warned = self._unread, 0, False
        while (end := unread.find(b"\n", searched)) < 0:
            searched = len(unread)
            if searched > MAX_LINE_BYTES:
                self._exchange.append(("<", bytes(unread[: _BYTES_SHOWN + 1])))
                raise MalformedError(f"a line is longer than {MAX_LINE_BYTES // 2**20} MiB")
            if self._poll.poll(_SLOW_MILLISECONDS):
                chunk = self._output.read(2**16)
                if not chunk:
                    raise EOFError
                unread += chunk
            elif self._process.poll() is not None:
                # The program has exited, and one of its children keeps the pipe open.
                raise EOFError
            elif not has_warned:  # A time-out kills this process, so print the last lines now.
                print(f"Waiting for a whole line after:\n{self._last_lines()}", file=sys.stderr)
                has_warned = True
        line = bytes(unread[:end])
        del unread[: end + 1]
        self._exchange.append(("<", line))
        return line

    def _ending(self) -> str:
        status = self._process.returncode
        return f"status {status}" if status >= 0 else str(signal.strsignal(-status))

    def _last_lines(self) -> str:
        return "\n".join(
            f"{way} {line[:_BYTES_SHOWN].decode(errors='replace').rstrip()}"
            + "..." * (len(line) > _BYTES_SHOWN)
            for way, line in self._exchange
        )


def _stop(process: "subprocess.Popen[bytes]", *pipes: IO[bytes]) -> None:
    for pipe in pipes:
        pipe.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
