"""The scenario format for servers: a list of requests, none of which refers to another.

A scenario names its texts and does not spell them out. A server's cache outlives a run, so new
tokens are drawn each time that a scenario is played.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvconform.canary.vocabulary import CONTEXT, STARTS
from kvconform.jsonfiles import DIALECT, ScenarioError, UnreadableError, explain, read_json
from kvconform.server.client import Api
from kvconform.server.subject import Feature

MOST_REQUESTS = 20_000
MOST_IN_FLIGHT = 64
_MOST_BYTES = 16 * 2**20

Length = Annotated[int, Field(ge=1, le=CONTEXT)]
Count = Annotated[int, Field(ge=0, le=CONTEXT)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Piece(_Part):
    """Some tokens of a prompt."""

    kind: Literal["text", "question", "reply"]
    """A text is random words. A question is a word that makes the reply read all of the prompt.
    A reply is what the canary says after the pieces before it."""
    length: Length = 1
    name: Name = "a"
    """The name of a text. Texts of one name have the same words."""
    skip: Count = 0
    """How many words of the text are left out at its beginning."""


Prompt = tuple[Piece, ...]
"""A prompt is a first token and then these pieces. Most prompts share that token, as a real model's
prompts do."""


def length_of(prompt: Prompt) -> int:
    return 1 + sum(piece.length for piece in prompt)


class Request(_Part):
    name: Name
    prompt: Prompt
    start: Annotated[int, Field(ge=0, lt=len(STARTS))] = 0
    """Which of the canary's first tokens comes before the prompt's pieces."""
    max_tokens: Length | None = None
    """The reply's length. By default it has as many tokens as it takes to read all the prompt."""
    api: Api | None = None
    """The API to send the request to. By default that is completions, if the server has it."""
    stream: bool = False
    choices: Annotated[int, Field(ge=1, le=16)] = 1
    """The API's `n`."""
    salt: Name | None = None
    adapter: Literal[0, 1, 2] = 0
    """The canary's `lora-1` or `lora-2`, or 0 for the base model."""
    conversation: Name | None = None
    """Sent as the header `X-Session-ID`."""
    beside: Annotated[int, Field(ge=0, lt=MOST_IN_FLIGHT)] = 0
    """The request is sent once at most this many earlier requests are running."""
    after_tokens: Count = 0
    """The request also waits until the one before it has streamed this many tokens, or ended."""
    abort_after: Count | None = None
    """The client leaves once the request has streamed this many tokens. With 0, it leaves some
    milliseconds after it begins to send, whether or not a token has come."""

    @property
    def needs(self) -> set[Feature]:
        wants: dict[Feature, object] = {
            "completions": self.api == "completions",
            "chat": self.api == "chat",
            "streams": self.stream,
            "aborts": self.abort_after is not None,
            "choices": self.choices > 1,
            "cache_salt": self.salt,
            "lora": self.adapter,
        }
        return {feature for feature, is_wanted in wants.items() if is_wanted}

    @model_validator(mode="after")
    def _can_be_sent(self) -> "Request":
        if not self.prompt or self.prompt[0].kind != "text":
            raise ValueError("a prompt begins with a text, which keeps it apart from earlier ones")
        if self.abort_after and not self.stream:
            raise ValueError('`abort_after` counts streamed tokens, so it needs "stream": true')
        return self


class _CaseReference(_Part):
    id: str
    seed: int = 0


class Scenario(_Part):
    """Requests to a server that serves the canary."""

    model_config = ConfigDict(title="kvconform scenario for a server")

    schema_uri: str | None = Field(default=None, alias="$schema")
    version: Literal[1]
    description: str = ""
    requests: Annotated[list[Request], Field(max_length=MOST_REQUESTS)] = Field([])
    case: _CaseReference | None = None
    """Run this case of the suite, in place of the requests."""
    steps: tuple[()] = ()
    """Always empty. Only a scenario for a manager has steps."""

    @model_validator(mode="after")
    def _can_run(self) -> "Scenario":
        if not (self.requests or self.case):
            raise ValueError("`requests` needs at least one request")
        if len({request.name for request in self.requests}) < len(self.requests):
            raise ValueError("two requests have the same name")
        return self


def read_scenario(path: Path) -> Scenario:
    try:
        document = read_json(path, _MOST_BYTES)
    except UnreadableError as error:
        raise ScenarioError(str(error)) from None
    if isinstance(document, dict) and document.get("steps"):
        raise ScenarioError("it has `steps`, which are calls on a manager. A server takes none")
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        raise ScenarioError(explain(error, document)) from None


def document_of(requests: list[Request]) -> dict[str, Any]:
    return Scenario(version=1, requests=requests).model_dump(mode="json", exclude_defaults=True)


def json_schema() -> dict[str, Any]:
    return DIALECT | Scenario.model_json_schema()
