"""A server's address, its API key, and the keys of `--impl-option` that apply to a server."""

import os
import re
from collections.abc import Mapping
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconform.canary.vocabulary import CONTEXT
from kvconform.loading import LoadError, nearest, without_secrets

KEY_VARIABLE = "KVCONFORM_API_KEY"
"""Not `OPENAI_API_KEY`, which would send the key for one service to whatever is tested."""

SHORTEST_CONTEXT = 256
USUAL_CONTEXT = 1024


class Options(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str | None = None
    """The canary's name on the server."""
    context: int | None = Field(default=None, ge=SHORTEST_CONTEXT, le=CONTEXT)
    """The most tokens in one request, with its reply."""
    pool: int | None = Field(default=None, ge=SHORTEST_CONTEXT, le=2**20)
    """How many tokens the server's cache holds. Loads are sized to overflow it."""
    cached_tokens: Literal["judge", "ignore"] = "judge"
    """Whether to check that count. A decode server may include what a prefill server sent it."""
    aborts: bool = True
    """Whether to abort requests. A baseline cannot list a bug that aborts trigger only at times."""
    note: str | None = None
    """What the report should say about the server, such as which kernels were replaced."""


def options_of(given: Mapping[str, str]) -> Options:
    for key in given.keys() - Options.model_fields.keys():
        raise LoadError(f"A server takes no option {key!r}. {nearest(key, Options.model_fields)}")
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise LoadError(f"--impl-option {problem['loc'][0]}: {problem['msg']}.") from None


def root_of(address: str) -> str:
    """Validate a server's address, and return the part of it that comes before `/v1`."""
    if without_secrets(address) != address:
        raise LoadError(f"An address takes no password or query. Put a key in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(address)
        is_valid = parts.hostname and parts.port != 0 and not re.search(r"\s", address)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise LoadError(f"{address!r} is not an address. Write it as http://127.0.0.1:8080.")
    return re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", address)


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise LoadError(f"{KEY_VARIABLE} has a character that no HTTP header can carry.")
    return key
