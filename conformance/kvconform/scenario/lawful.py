"""Which steps an engine may take now. The suite makes only lawful calls."""

from kvconform.engine.sequence import Seq
from kvconform.engine.sim import Sim
from kvconform.scenario import format as fmt


def objection(sim: Sim, step: fmt.Step) -> str | None:
    """Why the step is not lawful, if it is not."""
    ahead = sim.steps_ahead
    match step:
        case fmt.Admit() if any(seq.name == step.request for seq in sim.holders()):
            return f"{step.request!r} is live, or still in a transfer"
        case fmt.Event() if step.op != "suspend":
            under_way = sim.connector.loads if step.op.startswith("load") else sim.connector.saves
            return None if step.request in under_way else f"{step.request!r} has no such transfer"
        case fmt.Append():
            problems = (_generation_objection(sim, name) for name in step.sampled)
            return next(filter(None, problems), None)
        case fmt.Batch() if ahead > (step.op == "reserve"):
            return "an earlier step has to run first"
        case fmt.Batch() if ahead and any(seq.drafts for seq in sim.live.values()):
            return "drafts have to be settled first"
        case fmt.Bare(op="run") if not ahead:
            return "no step is reserved"
        case fmt.Bare(op="reset") if ahead or sim.holders():
            return "requests still hold pages"
        case (
            fmt.Prefill()
            | fmt.Decode()
            | fmt.Release()
            | fmt.Event()
            | fmt.Propose()
            | fmt.Accept()
        ):
            seq = sim.live.get(step.request)
            return _request_objection(sim, step, seq) if seq else f"{step.request!r} is not live"
    return None


def _generation_objection(sim: Sim, name: str) -> str | None:
    if (seq := sim.live.get(name)) is None:
        return f"{name!r} is not live"
    if seq.remaining or seq.drafts:
        return f"{name!r} has not finished its prompt, or its last token"
    if seq.request.prefill_only or len(seq.tokens) >= sim.config.llm_args["max_seq_len"]:
        return f"{name!r} may have no more tokens"
    return None


def _request_objection(sim: Sim, step: fmt.Step, seq: Seq) -> str | None:
    if sim.steps_ahead > isinstance(step, fmt.Release):
        return "a reserved step has to run first"
    match step:
        case fmt.Release() | fmt.Event() if seq.drafts:
            return f"{seq} has drafts to settle"
        case fmt.Release() if step.save and (
            seq.suspended or sim.steps_ahead or not seq.first_step
        ):
            return f"{seq} has nothing settled on the device to save"
        case fmt.Release() if sim.steps_ahead and not seq.first_step and seq.was_granted:
            return f"{seq} has its first step reserved"
        case fmt.Event() if not seq.first_step:
            return f"{seq} has not begun to run"
        case fmt.Decode():
            return _generation_objection(sim, seq.name)
        case fmt.Propose():
            count = len(fmt.expand(step.tokens))
            room = sim.config.llm_args["max_seq_len"] - len(seq.tokens)
            follows_append = seq.remaining == 1 and seq.position >= seq.prompt_length
            if (
                seq.drafts
                or not follows_append
                or not 0 < count <= min(room, sim.config.max_drafts)
            ):
                return f"{seq} takes up to `max_drafts` drafts, straight after an append"
        case fmt.Accept() if not seq.drafts or step.count > max(0, seq.drafts - seq.remaining):
            return f"{seq} has not computed that many drafts"
    return None
