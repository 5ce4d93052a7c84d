"""An implementation that passes each call on to a program."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from kvconform.driver.errors import Violation
from kvconform.loading import LoadError
from kvconform.process.messages import TO_PROGRAM, VERSION, setup_to_send
from kvconform.process.program import Program
from kvconform.protocol import Declaration, Setup


class RemoteManager:
    def __init__(self, program: Program, number: int) -> None:
        self._program, self._number = program, number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if (call := TO_PROGRAM.get(name)) is None:
            raise AttributeError(name)
        return lambda *given: self._program.call(call, call.named(given), manager=self._number)

    def close(self) -> None:
        self._program.call(TO_PROGRAM["close"], {}, manager=self._number)
        self._program.connectors.pop(self._number, None)


class Implementation:
    """One program serves every case. If it has to be stopped, the next case starts another."""

    def __init__(self, options: Mapping[str, str] | None = None) -> None:
        self._options = dict(options or {})
        self._program: Program | None = None
        self._numbers = count(1)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle only the options, so that a copy in another process starts its own program."""
        return Implementation, (self._options,)

    def declare(self, options: Mapping[str, str]) -> Declaration:
        if "command" not in options:
            raise LoadError("--impl=process needs --impl-option command=COMMAND.")
        if options["command"] != self._options.get("command"):
            self._program = None
        self._options = dict(options)
        try:
            return self._introduce()
        except Violation as violation:
            finding = violation.finding
            lines = [f"{options['command']!r} is not ready: {finding.message}"]
            raise LoadError("\n".join([*lines, *finding.details.values()])) from None

    def create(self, setup: Setup) -> Any:
        program, number = self._running(), next(self._numbers)
        if setup.connector:
            program.connectors[number] = setup.connector
        told = setup_to_send(replace(setup, options=_without_command(setup.options)))
        program.call(TO_PROGRAM["create"], {"setup": told}, manager=number)
        return RemoteManager(program, number)

    def parse(self, llm_args: dict[str, Any]) -> Any:
        return self._running().call(TO_PROGRAM["parse"], {"llm_args": llm_args})

    def finish(self, seconds: float) -> None:
        """End the program after the last case.

        Raises a `Violation` unless it exits with status 0 within `seconds`.
        """
        if self._program and self._program.stop.alive:
            self._program.finish(seconds)

    def _introduce(self) -> Declaration:
        if not (self._program and self._program.stop.alive):
            self._program = Program(self._options["command"])
        arguments = {"options": _without_command(self._options)}
        declared: Declaration = self._program.call(
            TO_PROGRAM["declare"], arguments, version=VERSION
        )
        return declared

    def _running(self) -> Program:
        if not (self._program and self._program.stop.alive):
            self._introduce()
        assert self._program
        return self._program


def _without_command(options: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in options.items() if key != "command"}
