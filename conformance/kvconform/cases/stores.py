"""A backend's own store, under other forms of KV, damage, and requests that end too early."""

from contextlib import ExitStack
from typing import Any, Literal

from kvconform.cases.registry import ON_OFF, case, reaches
from kvconform.cases.separation import FIELDS, SHARED, variants
from kvconform.driver.errors import Unsupported
from kvconform.ops.steps import Reserve, Run, Step
from kvconform.ops.store import Damage, NoteEntries
from kvconform.protocol import Capability, Reason, Scope
from kvconform.sim.presets import FORMS
from kvconform.sim.sim import Sim

SHAPES = ["llama", "gemma", "mamba-hybrid"]
_WRONG_KV = "KV-1", "KV-2"
_DamageKind = Literal["cut-entries", "remove-entries"]


@reaches("hit through a store")
@case("STORE-1", "KV-1", shape=SHAPES, chunk=["short", "block", "whole"], store=True, pages=12)
@case("STORE-3", "STORE-1", ranks=[2], store=True, pages=12)
def evicted_prefix_comes_back_from_the_store(sim: Sim) -> None:
    stem = sim.serve("alice", sim.tokens(4 * sim.entry_tokens)).tokens
    for turn in range(2):
        sim.settle()
        sim.overwrite_idle_memory()
        with sim.blame("STORE-3" if sim.config.ranks > 1 else "KV-1", "KV-1"):
            stem = sim.serve(f"turn-{turn}", stem + sim.tokens(2 * sim.entry_tokens)).tokens


@reaches("hit through a store")
def store_keeps_evicted_caches_apart(sim: Sim, field: str) -> None:
    prompt = sim.tokens(2 + 3 * sim.entry_tokens)
    for turn in ("first", "again"):
        for number, details in enumerate(variants(sim, field)):
            with sim.blame("STORE-2", "SCOPE-1", "MEDIA-1", "KV-1"):
                sim.serve(f"{turn}-{number}", prompt, **details)
            sim.settle()
            sim.overwrite_idle_memory()


for _field, _capability in FIELDS.items():
    case("STORE-2", "STORE-1", needs=[_capability], field=[_field], store=True, pages=6)(
        store_keeps_evicted_caches_apart
    )


@reaches("hit through a store")
@case("KV-1", "STORE-1", store=True, pages=12)
def stored_block_is_no_hit_after_another_prefix(sim: Sim) -> None:
    """A key that covers only its own block gives bob the KV that alice computed after her head."""
    heads = [sim.tokens(sim.entry_tokens) for _ in range(2)]
    shared = sim.tokens(2 * sim.entry_tokens)
    for name, prompt in ("alice", heads[0] + shared), ("owner", heads[1]):
        sim.serve(name, prompt + sim.tokens(2))
        sim.settle()
        sim.overwrite_idle_memory()
    sim.serve("bob", heads[1] + shared + sim.tokens(2))


def _second_form(sim: Sim, change: str) -> dict[str, Any]:
    """The changes to the configuration of a second manager on the same store."""
    sizes = set(sim.subject.declaration.block_sizes or [2 * sim.block]) - {sim.block}
    if change == "block" and not sizes:
        raise Unsupported("needs a second block size")
    block = min(sizes, key=lambda size: abs(size - sim.block), default=sim.block)
    changes: dict[str, dict[str, Any]] = {
        "dtype": vars(sim.config.with_settings(dtype="bfloat16")),
        "block": vars(sim.config.with_settings(tokens_per_block=block)),
        "layout": {"other_layout": True},
        "ranks": {"ranks": 2},
    }
    return changes[change]


@reaches("hit through a store")
def store_is_shared_with_another_form(sim: Sim, change: str, restart: bool) -> None:
    """Managers of two forms each write one prompt, and new managers of both forms read both.

    With `restart`, the writers have ended by then.
    """
    forms, clause = [{}, _second_form(sim, change)], "STORE-2" if change == "dtype" else "STORE-3"
    prompts = [sim.tokens(2 + 4 * sim.entry_tokens) for _ in forms]
    with sim.blame(clause, *_WRONG_KV, "CALL-1"), ExitStack() as running:
        for number, (form, prompt) in enumerate(zip(forms, prompts, strict=True)):
            writer = running.enter_context(sim.sibling(**form))
            writer.serve(f"writer-{number}", prompt)
            if restart:
                running.close()
            else:
                writer.settle()
        for form in forms:
            with sim.sibling(**form) as reader:
                for number, prompt in enumerate(prompts):
                    reader.serve(f"reader-{number}", prompt)


for _change, _clause, _needs in (
    ("dtype", "STORE-2", [Capability.DTYPE]),
    ("layout", "STORE-3", [Capability.LAYOUTS]),
    ("block", "STORE-3", []),
    ("ranks", "STORE-3", [Capability.RANKS]),
):
    case(
        _clause,
        "STORE-1",
        needs=_needs,
        traits=SHARED,
        change=[_change],
        restart=ON_OFF,
        dtype="float16",
        store=True,
        pages=24,
    )(store_is_shared_with_another_form)


def _note_new_entries(sim: Sim) -> None:
    """End a part of the store's entries. Without visible entries, there is nothing to damage."""
    measures = sim.do(NoteEntries()) or {}
    if not measures["entries"]:
        raise Unsupported("needs a store whose entries it can reach")


@reaches("damaged store")
@case(
    "STORE-4",
    traits=SHARED,
    damage=["cut-entries", "remove-entries"],
    part=[0, 1, 2],
    steps=[-1, 0, 1, 2],
    shape=SHAPES,
    store=True,
    pages=12,
)
def damaged_entry_is_never_used(sim: Sim, damage: _DamageKind, part: int, steps: int) -> None:
    """The damage comes after bob's admission and `steps` steps, or with -1 before the admission.

    A manager that runs ahead also has its next step reserved then, and so may have looked up the
    damaged entry.
    """
    prompt: list[int] = []
    intact = sim.serve("elder", sim.tokens(2 + 2 * sim.entry_tokens)).tokens
    sim.settle()
    sim.do(NoteEntries())
    for number in range(3):
        prompt += sim.tokens(2 * sim.entry_tokens)
        sim.serve(f"writer-{number}", [*prompt, *sim.tokens(2)])
        sim.settle()
        _note_new_entries(sim)
    prompt += sim.tokens(2)
    with sim.sibling() as other, other.blame("STORE-4", *_WRONG_KV, "CALL-1", "PAGE-2"):
        if steps < 0:
            sim.do(Damage(damage, part))
        bob = other.admit("bob", prompt)
        for _ in range(steps):
            other.do(Step({bob.name: 1}))
        is_ahead = Capability.RUN_AHEAD in other.driver.capabilities and steps > 0
        if is_ahead:
            other.do(Reserve({bob.name: len(prompt)}))
        if steps >= 0:
            sim.do(Damage(damage, part))
        if is_ahead:
            other.do(Run())
        other.advance(bob)
        other.decode(bob)
        other.finish(bob)
        other.serve("carol", prompt)
        other.serve("dave", intact)  # The failure must not have stopped the store.


@reaches("damaged store")
@case(
    "STORE-4",
    traits=SHARED,
    damage=["remove-entries", "cut-entries"],
    entry=[0, 1, 2, 3],
    shape=SHAPES[:2],
    ranks=2,
    store=True,
    pages=12,
)
def one_rank_loses_its_entry(sim: Sim, damage: _DamageKind, entry: int) -> None:
    """Where ranks have entries of their own, one of them then finds less than the other."""
    prompt = sim.serve("first-part", sim.tokens(2 + 2 * sim.entry_tokens)).tokens
    sim.settle()
    sim.do(NoteEntries())
    prompt = sim.serve("second-part", prompt + sim.tokens(2 * sim.entry_tokens)).tokens
    sim.settle()
    _note_new_entries(sim)
    sim.do(Damage(damage, entry=entry))
    with sim.sibling() as other, other.blame("STORE-4", *_WRONG_KV, "CALL-1", "PAGE-2"):
        other.decode(other.prefill("bob", prompt))


@reaches("batch", "decode into a new block")
@case("CALL-1", "KV-1", large=[0, 1], chunk=["block", "whole"], store=True, store_blocks=4)
def batch_has_more_to_save_than_the_store_takes(sim: Sim, large: int) -> None:
    """The saves of one request do not fit. The others of its batch go on, and may be saved."""
    lengths = [1 + (8 if number == large else 2) * sim.entry_tokens for number in range(3)]
    batch = [sim.admit(f"r{number}", sim.tokens(length)) for number, length in enumerate(lengths)]
    sim.advance(*batch)
    sim.decode(*batch, steps=sim.block + 1)
    sim.finish(batch.pop(large))
    sim.decode(*batch, steps=sim.block + 1)
    sim.finish(*batch)
    sim.settle()
    sim.overwrite_idle_memory()
    for seq in batch:
        sim.serve(f"{seq}-again", seq.tokens)


@reaches("preemption", "hit through a store")
@case("STORE-1", "KV-1", evicted=ON_OFF, chunk=["block", "whole"], store=True, pages=16)
def resumed_request_is_saved_to_its_end(sim: Sim, evicted: bool) -> None:
    """Alice comes back with another block table, and a connector may still have her first one."""
    alice = sim.admit("alice", sim.tokens(1 + 6 * sim.entry_tokens))
    sim.advance(alice, count=3 * sim.entry_tokens + 1)
    sim.preempt(alice)
    sim.settle()
    if evicted:
        sim.overwrite_idle_memory()
    sim.finish(sim.resume(alice))
    sim.settle()
    sim.overwrite_idle_memory()
    sim.serve("bob", alice.tokens)


@reaches("damaged store", "hit through a store")
@case("STORE-1", "STORE-4", damage=["cut-entries", "remove-entries"], store=True, pages=12)
def store_goes_on_after_many_failed_loads(sim: Sim, damage: _DamageKind) -> None:
    """Six loads each lose their first entry after the lookup, so that whatever a failed load leaks
    adds up. The store must then still work."""
    for turn in range(6):
        sim.do(NoteEntries())
        prompt = sim.serve(f"head-{turn}", sim.tokens(1 + sim.entry_tokens)).tokens
        sim.settle()
        _note_new_entries(sim)
        prompt = sim.serve(f"whole-{turn}", prompt + sim.tokens(6 * sim.entry_tokens)).tokens
        sim.settle()
        sim.overwrite_idle_memory()
        sim.settle()
        reader = sim.admit(f"reader-{turn}", prompt)
        sim.do(Damage(damage, part=2 * turn))
        with sim.blame("STORE-4", *_WRONG_KV, "CALL-1", "PAGE-2"):
            sim.advance(reader)
        sim.finish(reader)
        sim.settle()
    evicted_prefix_comes_back_from_the_store(sim)


@reaches("hit through a store")
@case(
    "STORE-6",
    needs=[Capability.LORA, Capability.LORA_NAMES],
    traits=SHARED,
    restart=ON_OFF,
    store=True,
    pages=12,
)
def engines_give_one_lora_id_to_two_adapters(sim: Sim, restart: bool) -> None:
    """The engine with the other adapter starts beside the writer, or after it has ended."""
    prompt, scope = sim.tokens(2 + 3 * sim.entry_tokens), Scope(lora_id=1)
    with ExitStack() as running:
        writer = running.enter_context(sim.sibling())
        writer.serve("writer", prompt, scope=scope)
        writer.settle()
        with sim.sibling() as same:
            same.serve("same-adapter", prompt, scope=scope)
        if restart:
            running.close()
        with sim.sibling(lora_prefix="other-") as other, other.blame("STORE-6", *_WRONG_KV):
            other.serve("other-adapter", prompt, scope=scope)


@reaches("hit through a store")
@case(
    "STORE-5",
    "KV-1",
    moment=["admitted", "looking-up", "loading"],
    reason=["aborted", "preempted"],
    shape=SHAPES,
    store=True,
    pages=12,
)
def request_ends_while_its_store_loads(sim: Sim, moment: str, reason: Reason) -> None:
    """A newcomer takes all that the request leaves, and reads on while the load may still land.

    Where it can, the request ends before the step that begins its load has run. A quick store would
    otherwise have finished by then, in some runs and not in others.
    """
    prompt = sim.serve("alice", sim.tokens(4 * sim.entry_tokens)).tokens + sim.tokens(2)
    sim.settle()
    sim.overwrite_idle_memory()
    sim.settle()
    bob, driver = sim.admit("bob", prompt), sim.driver
    is_ahead = moment == "loading" and Capability.RUN_AHEAD in driver.capabilities
    while moment != "admitted":
        sim.do((Reserve if is_ahead else Step)({bob.name: 1}))
        has_begun = moment == "looking-up" or sim.in_use() or not driver.is_transferring
        if is_ahead and (bob.was_granted or not has_begun):
            sim.do(Run())
        if has_begun:
            break
    sim.release(reason, bob)
    if driver.pending:
        sim.do(Run())
    newcomer = sim.filler(sim.idle_blocks())
    sim.idle()
    sim.abort(newcomer)
    sim.serve("bob", prompt)


@reaches("hit through a store", "batch")
@case(
    "STORE-4",
    "KV-1",
    store_blocks=[16, 18],
    steps=[0, 1, 2],
    shape=SHAPES[:2],
    store=True,
    pages=12,
)
def full_store_evicts_under_a_load(sim: Sim, steps: int) -> None:
    """The store has just kept a prefix that the device has lost. Between its lookup and its load,
    another request's saves need the room."""
    for turn in range(2):
        prompt = sim.serve(f"owner-{turn}", sim.tokens(1, blocks=3)).tokens
        sim.settle()
        sim.overwrite_idle_memory()
        sim.settle()
        saver = sim.admit(f"saver-{turn}", sim.tokens(1, blocks=6))
        sim.advance(saver, count=sim.block)
        loader = sim.admit(f"loader-{turn}", prompt)
        for _ in range(steps):
            sim.do(Step({saver.name: sim.block, loader.name: 1}))
        with sim.blame("STORE-4", *_WRONG_KV):
            sim.advance(saver, loader)
        sim.finish(saver, loader)


@reaches("hit through a store")
@case("STORE-7", traits=SHARED, store_blocks=[16], store=True, pages=12)
def full_store_takes_the_newest_prompt(sim: Sim) -> None:
    """The prompts are three times as much as the store holds."""
    length, limit = 2 * sim.entry_tokens, (sim.config.store_blocks or 0) * sim.block
    if 2 * length > limit or not sim.driver.settings.traits.store_granularity:
        raise Unsupported("needs a store with small entries, and from which hits are required")
    for number in range(3 * limit // length):
        prompt = sim.serve(f"r{number}", sim.tokens(length + 1)).tokens
        sim.settle()
    with sim.sibling() as other:
        other.expect_hit("STORE-7", other.serve("again", prompt), length)


@reaches("hit through a store")
def store_gives_back_every_form(sim: Sim, form: str) -> None:
    evicted_prefix_comes_back_from_the_store(sim)


for _form, (_capability, _parameters) in FORMS.items():
    case(
        "STORE-3", "STORE-1", needs=[_capability], form=[_form], store=True, pages=12, **_parameters
    )(store_gives_back_every_form)
