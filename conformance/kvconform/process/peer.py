"""One end of the pipe. Either end may call the other while it works on an answer."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from kvconform.driver.forms import first_problem
from kvconform.process.messages import Call, line_of
from kvconform.protocol import DeviceError, UnsupportedSetupError

Message = dict[str, Any]
_ANSWER_KEYS = {"id", "result", "error", "kind"}
_KINDS: dict[object, type[Exception]] = {
    "device": DeviceError,
    "unsupported": UnsupportedSetupError,
    "refusal": ValueError,
}


class MalformedError(Exception):
    """The other end has sent a line that has no place here."""


class RemoteError(Exception):
    """The other end has answered a call with an error."""


class Peer:
    def __init__(self) -> None:
        self._ids = count(1)

    def send(self, line: bytes) -> None:
        raise NotImplementedError

    def receive(self) -> bytes:
        raise NotImplementedError

    def carry_out(self, message: Message) -> object:
        """The result of a call from the other end."""
        raise NotImplementedError

    def call(self, call: Call, arguments: Mapping[str, Any], **envelope: object) -> Any:
        number = next(self._ids)
        self.send(line_of({"id": number, "call": call.name, **envelope, "args": arguments}))
        while "call" in (message := self.next_message()):
            self.answer(message)
        if strays := message.keys() - _ANSWER_KEYS:
            raise MalformedError(f"an answer has `result` or `error`, and no key {min(strays)!r}")
        if message["id"] != number:
            raise MalformedError(f"the answer has the id {message['id']!r}, not {number}")
        if "error" in message:
            raise _KINDS.get(str(message.get("kind")), RemoteError)(message["error"])
        try:
            return call.result.validator.validate_python(message.get("result"))
        except ValidationError as error:
            problem, _ = first_problem(error, "result")
            raise MalformedError(problem) from None

    def answer(self, message: Message) -> None:
        self.send(line_of({"id": message["id"], "result": self.carry_out(message)}))

    def next_message(self) -> Message:
        line = self.receive()
        try:
            message = from_json(line)
        except ValueError as error:
            problem = f"a line is not JSON ({error}). Logs belong on standard error"
            raise MalformedError(problem) from None
        if not isinstance(message, dict) or "id" not in message:
            raise MalformedError("a line is not an object with an `id`")
        # Many JSON libraries write every field of a struct, with null for those that are unset.
        return {key: value for key, value in message.items() if value is not None or key == "id"}
