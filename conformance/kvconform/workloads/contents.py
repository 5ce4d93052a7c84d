"""The engine's check of what every slot holds, for one request at a time."""

from collections.abc import Collection, Sequence

from kvconform.engine.backend import Backend
from kvconform.engine.config import Config
from kvconform.engine.forward import Forward
from kvconform.engine.sequence import Seq
from kvconform.protocol import Capability, Copy, Request

_REMEMBERED_WRITES = 64
"""They serve only to say who wrote a wrong value, and a trace has too many to keep them all."""


class ContentCheck:
    _seq: Seq

    def __init__(self, backend: Backend, config: Config, declared: Collection[Capability]) -> None:
        self._forward = Forward(backend, config.layers, declared)
        self._model = config.model

    def begin(self, request: Request) -> None:
        self._seq = Seq(request, self._model)

    def append(self, token: int) -> None:
        self._seq.append(token)

    def run(self, copies: Sequence[Copy], span: range | None) -> None:
        forward, seq = self._forward, self._seq
        forward.step += 1
        forward.memory.apply(copies)
        if span:
            if seq.hit is None:
                seq.start_at(span.start)
            forward.run([seq], {seq: span})
            seq.first_step = seq.first_step or forward.step
            forward.forget_writes(keep=_REMEMBERED_WRITES)
