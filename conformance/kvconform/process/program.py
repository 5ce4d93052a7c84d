"""The program under test, as a child process. Its standard error is ours."""

import os
import select
import shlex
import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from kvconform.driver.errors import Violation
from kvconform.loading import LoadError
from kvconform.process.messages import MAX_LINE_BYTES, TO_SUITE, Call
from kvconform.process.peer import MalformedError, Message, Peer, RemoteError, first_problem
from kvconform.protocol import Connector

_LINES_SHOWN, _BYTES_SHOWN = 4, 300
_SLOW_MILLISECONDS = 1000
_EXIT_SECONDS = 1


class Program(Peer):
    def __init__(self, command: str) -> None:
        super().__init__()
        self.connectors: dict[int, Connector] = {}
        """By the number of their manager."""
        self._exchange: deque[tuple[str, bytes]] = deque(maxlen=_LINES_SHOWN)
        self._unread = bytearray()
        (its_input, self._input), (self._output, its_output) = os.pipe(), os.pipe()
        try:
            words = shlex.split(command) or [""]
            self._process = subprocess.Popen(
                words, stdin=its_input, stdout=its_output, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot start {command!r}: {error}") from None
        finally:
            os.close(its_input)
            os.close(its_output)
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        self.stop = weakref.finalize(self, _stop, self._process, self._input, self._output)

    def call(self, call: Call, arguments: Mapping[str, Any], **envelope: object) -> Any:
        """After anything but an answer or an error, the two ends are out of step for good."""
        if not self.stop.alive:
            raise Violation("CALL-1", f"the program had ended before {call.name}")
        try:
            return super().call(call, arguments, **envelope)
        except RemoteError as error:
            clause, message = "CALL-1", f"{call.name} failed: {error}"
        except MalformedError as error:
            self.stop()
            clause, message = "CALL-2", f"{call.name} got a malformed answer: {error}"
        except (EOFError, BrokenPipeError):
            self.stop()
            status = self._process.returncode
            ending = f"status {status}" if status >= 0 else signal.strsignal(-status)
            clause, message = "CALL-1", f"the program ended during {call.name} ({ending})"
        raise Violation(clause, message, exchange=self._last_lines())

    def carry_out(self, message: Message) -> object:
        hook, manager = TO_SUITE.get(str(message["call"])), message.get("manager")
        if hook is None or not isinstance(manager, int) or manager not in self.connectors:
            raise MalformedError("a program calls only the hooks of a manager's connector")
        try:
            arguments = hook.read_arguments(message.get("args"))
        except ValidationError as error:
            raise MalformedError(first_problem("args", error)) from None
        try:
            return getattr(self.connectors[manager], hook.name)(*arguments)
        except Exception as error:
            raise MalformedError(f"the connector cannot take {hook.name}: {error!r}") from None

    def send(self, line: bytes) -> None:
        self._exchange.append((">", line))
        while line:
            line = line[os.write(self._input, line) :]

    def receive(self) -> bytes:
        unread, searched, has_told = self._unread, 0, False
        while (end := unread.find(b"\n", searched)) < 0:
            if (searched := len(unread)) > MAX_LINE_BYTES:
                self._exchange.append(("<", bytes(unread[: _BYTES_SHOWN + 1])))
                raise MalformedError(f"a line is longer than {MAX_LINE_BYTES // 2**20} MiB")
            if self._poll.poll(_SLOW_MILLISECONDS):
                if not (chunk := os.read(self._output, 2**16)):
                    raise EOFError
                unread += chunk
            elif self._process.poll() is not None:  # A child of its own keeps the pipe open.
                raise EOFError
            elif not has_told:  # A time-out ends this process, and leaves only what it has printed.
                print(f"Waiting for a whole line after:\n{self._last_lines()}", file=sys.stderr)
                has_told = True
        line = bytes(unread[:end])
        del unread[: end + 1]
        self._exchange.append(("<", line))
        return line

    def _last_lines(self) -> str:
        return "\n".join(
            f"{way} {line[:_BYTES_SHOWN].decode(errors='replace').rstrip()}"
            + "..." * (len(line) > _BYTES_SHOWN)
            for way, line in self._exchange
        )


def _stop(process: "subprocess.Popen[bytes]", *pipes: int) -> None:
    for pipe in pipes:
        os.close(pipe)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
