"""The figures of a run."""

from collections import Counter
from collections.abc import Iterator, Mapping

from mutation.labels import KINDS, Labels
from mutation.records import Verdict

TARGET = 0.95


def summarize(verdicts: Mapping[str, Verdict], labels: Labels) -> tuple[str, bool]:
    """Return the report, and whether `TARGET` of the visible and forbidden mutants were killed."""
    survivors = {key: labels.kind_of(key) for key, found in verdicts.items() if not found.killer}
    kinds = Counter(survivors.values())
    killed, missed = len(verdicts) - len(survivors), kinds["gap"] + kinds["unlabelled"]

    def lines() -> Iterator[str]:
        for key, kind in sorted(survivors.items()):
            if kind in ("gap", "unlabelled"):
                yield f"{kind} after {verdicts[key].cases_run} cases: {key}"
        yield "\nOutcomes"
        for outcome, count in Counter(found.outcome for found in verdicts.values()).most_common():
            yield f"{count:7} {outcome}"
        yield "Survivors (model-labelled)"
        for kind, meaning in KINDS.items():
            yield f"{kinds[kind]:7} {kind}: {meaning}"
        yield "Killed"
        for among, total in {
            "mutants": len(verdicts),
            "that are visible through the protocol": killed + missed + kinds["valid"],
            "that are visible and forbidden": killed + missed,
        }.items():
            yield f"{killed / max(total, 1):7.1%} {killed} of {total} {among}"

    return "\n".join(lines()), killed > 0 and killed >= TARGET * (killed + missed)
