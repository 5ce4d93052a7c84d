"""Each form in which KV can lie in a backend's tensors, with each way of moving it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvconform.cases.forks import fork
from kvconform.cases.registry import case, reaches
from kvconform.cases.speculation import TREE
from kvconform.driver.state import Seq
from kvconform.ops.drafts import AcceptPath, Propose
from kvconform.ops.requests import Suspend
from kvconform.protocol import Capability
from kvconform.sim.presets import FORMS
from kvconform.sim.sim import Sim


@reaches("hit")
def pages_move_whole_in_every_form(sim: Sim, form: str) -> None:
    """A prefix goes down to any lower tier, comes up again, and has its last block copied."""
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    sim.serve("bob", prompt[:-1] + sim.tokens(2))
    sim.overwrite_idle_memory()
    sim.serve("carol", prompt + sim.tokens(1))


def _fork(sim: Sim, alice: Seq) -> None:
    sim.decode(fork(sim, alice, "child"), alice)


def _suspend(sim: Sim, alice: Seq) -> None:
    sim.do(Suspend(alice.name))
    sim.overwrite_idle_memory()


def _accept_a_path(sim: Sim, alice: Seq) -> None:
    sim.sample(alice)
    sim.do(Propose(alice.name, sim.tokens(len(TREE)), TREE))
    sim.advance(alice)
    sim.do(AcceptPath(alice.name, len(TREE) - 1))


_WAYS: dict[str, tuple[Callable[[Sim, Seq], None], Capability, dict[str, Any]]] = {
    "fork": (_fork, Capability.FORK, {}),
    "suspension": (_suspend, Capability.SUSPEND, {"host": 64}),
    "tree": (_accept_a_path, Capability.TREE_DRAFTS, {"max_drafts": len(TREE)}),
}
"""How a live request's KV can move, with what that needs of a backend and of its setup."""


@reaches("decode")
def live_request_moves_whole_in_every_form(sim: Sim, form: str, way: str) -> None:
    alice = sim.prefill("alice", sim.tokens(2, blocks=2))
    move, _, _ = _WAYS[way]
    move(sim, alice)
    sim.decode(alice)


for _form, (_capability, _parameters) in FORMS.items():
    _form_case = partial(case, "KV-1", form=[_form], **_parameters, pages=8)
    _form_case(needs=[Capability.REUSE, _capability], host=[0, 64], disk=[0, 64])(
        pages_move_whole_in_every_form
    )
    for _way, (_, _of_way, _setup) in _WAYS.items():
        _form_case(needs=[_capability, _of_way], way=[_way], **_setup)(
            live_request_moves_whole_in_every_form
        )
