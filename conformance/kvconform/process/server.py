"""`kvconform serve`: a Python implementation as a program."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvconform.driver.raising import what_the_machine_lacks
from kvconform.driver.threads import exit_on_thread_errors
from kvconform.loading import load_implementation
from kvconform.process.messages import TO_PROGRAM, TO_SUITE, VERSION, grants_to_send, line_of
from kvconform.process.peer import MalformedError, Message, Peer
from kvconform.protocol import DeviceError, Finished, Reservation, UnsupportedSetupError


class RemoteConnector:
    def __init__(self, peer: Peer, manager: int) -> None:
        self._peer, self._manager = peer, manager

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if (hook := TO_SUITE.get(name)) is None:
            raise AttributeError(name)
        return lambda *given, **named: self._peer.call(
            hook, hook.named(given) | named, manager=self._manager
        )

    def get_finished(self, rank: int = 0) -> Finished:
        finished: Finished = self.__getattr__("get_finished")(rank)
        return finished


class Server(Peer):
    def __init__(self, impl: str) -> None:
        """Takes the standard streams for itself, so that the backend's prints do no harm."""
        super().__init__()
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        exit_on_thread_errors()
        self._implementation = load_implementation(impl)
        self._managers: dict[int, object] = {}

    def serve(self) -> None:
        with suppress(EOFError, BrokenPipeError):
            while True:
                self.answer(self.next_message())

    def send(self, line: bytes) -> None:
        self._output.write(line)
        self._output.flush()

    def receive(self) -> bytes:
        if not (line := self._input.readline()):
            raise EOFError
        return line

    def answer(self, message: Message) -> None:
        try:
            super().answer(message)
        except Exception as error:
            self.send(line_of({"id": message["id"], **_described(error, message.get("call"))}))

    def carry_out(self, message: Message) -> object:
        call, number = TO_PROGRAM.get(message.get("call", "")), message.get("manager", 0)
        if call is None or message.get("version", VERSION) != VERSION:
            raise MalformedError(f"this is no call of version {VERSION}")
        arguments = call.read_arguments(message.get("args"))
        if call.name == "create":
            (setup,) = arguments
            connector = RemoteConnector(self, number) if setup.connector else None
            self._managers[number] = self._implementation.create(
                replace(setup, connector=connector)
            )
            return None
        target = self._managers[number] if call.is_on_a_manager else self._implementation
        if call.name == "close":
            del self._managers[number]
        result = getattr(target, call.name)(*arguments)
        if isinstance(result, Reservation):
            return replace(result, granted=grants_to_send(result.granted))
        if call.name == "take_events":
            return [_with_plain_ids(event) for event in result]
        return result if call.has_result else None


def _with_plain_ids(event: Any) -> Any:
    """Make the event's block ids integers or strings. In Python they may be any hashable value."""

    def plain(block: object) -> object:
        return block if block is None or isinstance(block, int | str) else repr(block)

    parent = {"parent": plain(event.parent)} if hasattr(event, "parent") else {}
    return replace(event, blocks=list(map(plain, event.blocks)), **parent)


def _described(error: Exception, call: object) -> dict[str, str]:
    if isinstance(error, DeviceError):
        return {"error": str(error), "kind": "device"}
    if isinstance(error, UnsupportedSetupError):
        return {"error": str(error), "kind": "unsupported"}
    if lack := what_the_machine_lacks(error):
        return {"error": lack, "kind": "device"}
    if call == "parse" and isinstance(error, ValueError | TypeError):
        return {"error": str(error), "kind": "refusal"}
    traceback.print_exc()
    return {"error": f"{type(error).__name__}: {error}"}
