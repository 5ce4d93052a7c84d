"""Reads what a server says of its models: the canary's name, its adapters, and its context."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from kvconform.loading import LoadError
from kvconform.server.address import KEY_VARIABLE
from kvconform.server.client import Endpoint, ServerError, connect
from kvconform.server.subject import Fields

_MOST_ADAPTERS = 4
_LOADING = 503
_SECONDS_BETWEEN_TRIES = 0.25


@dataclass(frozen=True)
class Listing:
    base: Fields
    """The fields of a request that ask for the model without an adapter."""
    adapters: list[Fields]
    """Sets of fields that may each select a canary's adapter. Only a reply tells which one."""
    context: int | None


class _Meta(BaseModel):
    n_ctx: int | None = None


class _Model(BaseModel):
    id: str
    max_model_len: int | None = None
    meta: _Meta | None = None


class _Models(BaseModel):
    data: list[_Model] | None = None


class _Adapter(BaseModel):
    id: int = Field(ge=0)


def read_listing(endpoint: Endpoint, name: str | None, patience: float) -> Listing:
    models = _models(endpoint, patience)
    adapters = [model.id for model in models if _is_adapter(model.id)][:_MOST_ADAPTERS]
    name = name or _canary_among(endpoint, [m.id for m in models if not _is_adapter(m.id)])
    limits = (m.max_model_len or (m.meta and m.meta.n_ctx) for m in models if m.id == name)
    context = next(limits, None) or None

    # llama-server picks adapters by their scales, vLLM by their names, and SGLang by BASE:NAME.
    if ids := _adapters_with_scales(endpoint, patience):
        base = {"model": name, "lora": [{"id": each, "scale": 0} for each in ids]}
        scaled: list[Fields] = [{"model": name, "lora": [{"id": each, "scale": 1}]} for each in ids]
        return Listing(base, scaled, context)
    names = [*adapters, *(f"{name}:{adapter}" for adapter in adapters)]
    return Listing({"model": name}, [{"model": each} for each in names], context)


def _models(endpoint: Endpoint, patience: float) -> list[_Model]:
    """Return the models that the server lists, if any. Wait for a server that is still loading."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return _Models.model_validate(_get(endpoint, "/v1/models", patience)).data or []
        except ValidationError:
            return []
        except ServerError as error:
            if error.status == _LOADING and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_TRIES)
            elif error.status in (401, 403):
                advice = f"Check the variable {KEY_VARIABLE}, from which its key is taken."
                raise LoadError(f"{endpoint.root} refuses access ({error}). {advice}") from None
            elif error.status in (200, 404, 405, 500, 501):
                return []
            else:
                raise LoadError(f"Cannot reach a server at {endpoint.root}: {error}") from None


def _adapters_with_scales(endpoint: Endpoint, patience: float) -> list[int]:
    with suppress(ServerError, ValidationError):
        listed = _get(endpoint, "/lora-adapters", patience)
        adapters = TypeAdapter(list[_Adapter]).validate_python(listed)
        return [adapter.id for adapter in adapters[:_MOST_ADAPTERS]]
    return []


def _is_adapter(name: str) -> bool:
    return name.rpartition("/")[2].startswith("lora-")


def _canary_among(endpoint: Endpoint, names: list[str]) -> str:
    """Pick the canary by its name alone, as trying a model may make the server load it."""
    likely = [name for name in names if "canary" in name.lower()] or names
    if len(likely) > 1:
        raise LoadError(
            f"The server lists several models: {endpoint.quote(', '.join(likely))}. "
            "Name the canary with --impl-option model=NAME."
        )
    return likely[0] if likely else "canary"


def _get(endpoint: Endpoint, path: str, patience: float) -> Any:
    async def get() -> Any:
        with anyio.move_on_after(patience):
            async with connect(endpoint) as client:
                return await client.get(path)
        raise ServerError(f"no answer within {patience:g} s")

    return anyio.run(get)
