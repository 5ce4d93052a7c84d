"""The OpenAI API, as far as the suite uses it. All traffic to a server goes through here."""

import json
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from ssl import SSLContext
from typing import Any, Literal

import httpx2
from pydantic import BaseModel, ValidationError

from kvconform.canary.vocabulary import as_text, as_tokens

Api = Literal["completions", "chat"]
Ending = Literal["unsent", "stalled", "finished", "aborted", "failed"]

_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_MOST_BYTES = 2**22
_CHARACTERS_SHOWN = 300


@dataclass(frozen=True)
class Endpoint:
    root: str
    key: str = field(default="", repr=False)

    def quote(self, text: str) -> str:
        """Shorten a text from the server for a message, and hide the API key if it is in there."""
        if self.key:
            # JSON and URLs may escape any of its characters.
            forms = (rf"(\\{{0,3}}{re.escape(c)}|(\\{{1,2}}u00|%){ord(c):02x})" for c in self.key)
            text = re.sub("".join(forms), "[key]", text, flags=re.IGNORECASE)
        return " ".join(text.split())[:_CHARACTERS_SHOWN]


@dataclass(frozen=True)
class Call:
    prompt: Sequence[int]
    max_tokens: int
    fields: Mapping[str, Any]
    """Further fields of the request's body: the model's name, and perhaps a salt or an adapter."""
    api: Api = "completions"
    stream: bool = False
    choices: int = 1
    conversation: str = ""

    def body(self) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": 0}
        if self.api == "chat":
            body["messages"] = [{"role": "user", "content": as_text(self.prompt)}]
        else:
            body["prompt"] = as_text(self.prompt)
        if self.stream:
            body["stream"] = True
        if self.choices > 1:
            # Servers refuse `n > 1` at temperature 0. At 1, a wrong token has odds of e**-31.
            body |= {"n": self.choices, "temperature": 1}
        return body | dict(self.fields)


@dataclass
class Answer:
    """What the server has sent so far in answer to one call."""

    ending: Ending = "unsent"
    """A call counts as `stalled` from when it is sent until it ends."""
    texts: dict[int, str] = field(default_factory=dict)
    """The text of each choice, by its index."""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    fingerprint: str = ""
    error: str = ""
    status: int | None = None
    """The HTTP status of the latest response, if that status was an error or a redirect."""

    @property
    def replies(self) -> list[list[int]]:
        return [as_tokens(text) for _, text in sorted(self.texts.items())]

    @property
    def length(self) -> int:
        return max(map(len, self.texts.values()), default=0)


class ServerError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Completion(BaseModel):
    """A whole response, or one event of a stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    system_fingerprint: str | None = None
    error: Any = None


class Client:
    def __init__(self, endpoint: Endpoint, http: httpx2.AsyncClient) -> None:
        self._endpoint, self._http = endpoint, http

    async def get(self, path: str) -> Any:
        """Return the JSON at this path. Raises `ServerError`."""
        async with self._request("GET", path) as response:
            content = await _read(response)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise ServerError("the answer is not JSON", response.status_code) from None

    async def complete(self, call: Call, answer: Answer, on_tokens: Callable[[], None]) -> None:
        """Fills in the answer as it comes, so that the caller may cancel this at any time."""
        answer.ending, answer.status = "stalled", None
        headers = {"X-Session-ID": call.conversation} if call.conversation else {}
        try:
            request = self._request("POST", _PATHS[call.api], json=call.body(), headers=headers)
            async with request as response:
                if call.stream:
                    await self._follow(response, call, answer, on_tokens)
                else:
                    self._add(await _read(response), call, answer)
        except ServerError as error:
            answer.ending, answer.error, answer.status = "failed", str(error), error.status
        else:
            answer.ending = "finished"

    async def _follow(
        self, response: httpx2.Response, call: Call, answer: Answer, on_tokens: Callable[[], None]
    ) -> None:
        async for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                return
            is_content = event.data and event.event in ("message", "error")
            if is_content and self._add(event.data.encode(), call, answer):
                on_tokens()

    def _add(self, content: bytes, call: Call, answer: Answer) -> bool:
        """Add a response, or one event of a stream, to the answer. Return whether it had tokens."""
        try:
            completion = _Completion.model_validate_json(content)
        except ValidationError:
            raise ServerError(f"the answer is not a completion: {self._shown(content)}") from None
        if completion.error:
            raise ServerError(f"the answer is an error: {self._shown(content)}")
        if usage := completion.usage:
            answer.prompt_tokens = usage.prompt_tokens
            if usage.prompt_tokens_details:
                answer.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if completion.system_fingerprint:
            answer.fingerprint = self._endpoint.quote(completion.system_fingerprint)
        has_tokens = False
        for choice in completion.choices or ():
            if choice.index not in range(call.choices):
                raise ServerError(f"the answer has a choice with the index {choice.index}")
            message = choice.message or choice.delta or _Message()
            text = choice.text or message.content or ""
            answer.texts[choice.index] = answer.texts.get(choice.index, "") + text
            has_tokens |= bool(text)
        if call.stream and answer.length > call.max_tokens:
            raise ServerError("the reply goes on past `max_tokens`")
        return has_tokens

    @asynccontextmanager
    async def _request(self, method: str, path: str, **more: Any) -> AsyncIterator[httpx2.Response]:
        try:
            async with self._http.stream(method, self._endpoint.root + path, **more) as response:
                status = response.status_code
                if response.is_redirect:
                    raise ServerError(f"status {status}, a redirect, which is not followed", status)
                if not response.is_success:
                    content = await _read(response)
                    raise ServerError(f"status {status}: {self._shown(content)}", status)
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ServerError(self._endpoint.quote(f"{type(error).__name__}: {error}")) from None

    def _shown(self, content: bytes) -> str:
        return self._endpoint.quote(content.decode(errors="replace"))


@asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Client]:
    """Open a client that has no time limit, and ignores proxies, redirects and `.netrc`."""
    headers = {"Accept-Encoding": "identity"}
    if endpoint.key:
        headers["Authorization"] = f"Bearer {endpoint.key}"
    # A server may close an idle connection just as it is used again, which would fail a request.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        headers=headers,
        timeout=None,
        limits=limits,
        verify=_certificates(),
        trust_env=False,
        follow_redirects=False,
    ) as http:
        yield Client(endpoint, http)


@cache
def _certificates() -> SSLContext:
    return httpx2.create_ssl_context()


async def _read(response: httpx2.Response) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _MOST_BYTES:
            raise ServerError(f"the answer is longer than {_MOST_BYTES // 2**20} MiB")
    return bytes(content)
