"""Notes each operation of the engine, so that a failure can be written as a scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kvconform.engine.config import Config
from kvconform.engine.connector import ScriptedConnector
from kvconform.engine.sequence import Prompt, Seq
from kvconform.protocol import Layer, Reason, Request, Scope

Document = dict[str, Any]

_RELEASES = {"finished": "finish", "aborted": "abort", "preempted": "preempt"}
_SHORTEST_RANGE = 3


class Recording:
    def __init__(self, config: Config, connector: ScriptedConnector) -> None:
        self._config, self._connector = config, connector
        self._steps: list[Document] = []

    def note(self, op: str, seq: Seq | None = None, **fields: object) -> None:
        self._steps.append({"op": op, **({"request": seq.name} if seq else {}), **fields})

    def admit(self, request: Request) -> None:
        script, name = self._connector, request.id
        usual = Request(name, request.tokens)
        details = {
            key: value
            for key in ("conversation", "prefill_only", "priority")
            if (value := getattr(request, key)) != getattr(usual, key)
        }
        if external := script.offers.get(name):
            details["external"] = external
            if name in script.delayed or name in script.failing:
                details["load"] = "asynchronous" if name in script.delayed else "failing"
        prompt = Prompt(request.tokens, request.scope, request.media)
        self.note("admit", None, request=name, **_lookup(prompt), **details)

    def probe(self, prompt: Prompt) -> None:
        self.note("probe", None, **_lookup(prompt))

    def release(self, seq: Seq, reason: Reason) -> None:
        saved = {"save": True} if seq.name in self._connector.saving else {}
        self.note(_RELEASES[reason], seq, **saved)

    def batch(self, op: str, field: str, values: Mapping[Seq, int]) -> None:
        self._steps.append({"op": op, field: {seq.name: value for seq, value in values.items()}})

    def conclude(self, op: str, *, is_only_reservation: bool) -> None:
        """A reservation that is run or reverted straight away is written as one step."""
        if is_only_reservation and self._steps[-1]["op"] == "reserve":
            self._steps[-1]["op"] = "step" if op == "run" else op
        else:
            self.note(op)

    def __len__(self) -> int:
        return len(self._steps)

    def scenario(self, length: int) -> Document:
        """With the first `length` steps. The audit needs none: every replay ends with it."""
        config = self._config
        steps = [
            step | {"tokens": compress(step["tokens"])} if "tokens" in step else step
            for step in self._steps[:length] or [{"op": "step", "wanted": {}}]
        ]
        extras = {"connector": config.connector, "max_drafts": config.max_drafts}
        return {
            "version": 1,
            "lenient": True,
            "llm_args": config.llm_args,
            "layers": [_layer(layer) for layer in config.layers],
            **{key: value for key, value in extras.items() if value},
            "steps": steps,
        }


def compress(tokens: Sequence[int]) -> list[int | list[int]]:
    """Runs of consecutive ids become ranges."""
    items: list[int | list[int]] = []
    start = 0
    for stop in range(1, len(tokens) + 1):
        if stop == len(tokens) or tokens[stop] != tokens[stop - 1] + 1:
            is_long = stop - start >= _SHORTEST_RANGE
            items += [[tokens[start], tokens[stop - 1] + 1]] if is_long else tokens[start:stop]
            start = stop
    return items


def _lookup(prompt: Prompt) -> Document:
    fields: Document = {"tokens": prompt.tokens}
    if prompt.scope != Scope():
        fields["scope"] = {k: v for k, v in asdict(prompt.scope).items() if v is not None}
    if prompt.media:
        fields["media"] = [asdict(item) | {"digest": item.digest.hex()} for item in prompt.media]
    return fields


def _layer(layer: Layer) -> Document:
    usual = asdict(Layer())
    needed = {"kind", "ratio"} if layer.kind == "compressed" else {"kind"}
    return {k: v for k, v in asdict(layer).items() if k in needed or v != usual[k]}
