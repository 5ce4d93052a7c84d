"""A baseline belongs to one subject, one set of options and one seed, and judges no other run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvconform.gate.arguments import Arguments, UsageError
from kvconform.gate.baseline import Baseline, read_baseline
from kvconform.loading import without_secrets
from kvconform.report.model import Mismatch


def require_same_run(baseline: Baseline | None, arguments: Arguments) -> None:
    """Raise `UsageError` if the baseline is for another `--impl`, other options or another seed.

    What the baseline does not record is not compared, and its next update records it.
    """
    if baseline is None:
        return
    if not (arguments.is_impl_given or baseline.impl or baseline.implementation):
        raise UsageError(f"{arguments.baseline} does not say whose baseline it is. Give --impl.")
    if baseline.impl not in (None, arguments.impl):
        given = without_secrets(arguments.impl)
        raise UsageError(_refusal("impl", f"--impl={baseline.impl}", f"--impl={given}"))
    if baseline.options is not None and not _allows(baseline.options, arguments.options):
        raise UsageError(_refusal("options", _shown(baseline.options), _shown(arguments.options)))
    if baseline.seed not in (None, arguments.seed):
        raise UsageError(_refusal("seed", f"--seed={baseline.seed}", f"--seed={arguments.seed}"))


def other_subject(baseline: Baseline | None, name: str) -> str | None:
    """Why the baseline is not that of the implementation which has declared this name."""
    if baseline and baseline.implementation and baseline.implementation.name != name:
        return _refusal("implementation", repr(baseline.implementation.name), repr(name))
    return None


def why_seed_is_in_doubt(baseline: Baseline, seed: int, found: Sequence[Mismatch]) -> str | None:
    """Return a reason to give no verdict, if a baseline without a seed may be for another seed.

    Under another seed a random walk takes other steps, so its listed failure seems mended.
    """
    has_stale_entries = any(mismatch.kind in ("now_passes", "other_clause") for mismatch in found)
    if baseline.seed is None and seed != 0 and has_stale_entries:
        return (
            f"The baseline records no seed, and does not match this run with --seed={seed}. "
            'Write the seed that it was made with into the file, such as "seed": 0.'
        )
    return None


def _allows(recorded: Mapping[str, str | None], given: Mapping[str, str]) -> bool:
    has_same_keys = recorded.keys() == given.keys()
    return has_same_keys and all(value in (None, given[key]) for key, value in recorded.items())


def _shown(options: Mapping[str, str | None]) -> str:
    pairs = (f"{key}={'ANY' if value is None else value}" for key, value in options.items())
    return shlex.join(f"--impl-option={pair}" for pair in pairs) or "the default options"


def _refusal(field: str, recorded: str, found: str) -> str:
    return (
        f"The baseline is for {recorded}, and this run is for {found}. Correct the command, or "
        f'give this run a baseline of its own. To move the baseline over, change its "{field}".'
    )


def baseline_for(arguments: Arguments) -> Baseline | None:
    if arguments.baseline is None or (
        arguments.update_baseline and not Path(arguments.baseline).exists()
    ):
        return None
    return read_baseline(Path(arguments.baseline))
