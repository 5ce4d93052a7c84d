"""The table of what connectors pass, from the baselines that they are held to."""

import re
from pathlib import Path

from kvconform.catalog import catalog
from kvconform.gate.baseline import Baseline, read_baseline
from kvconform.sim.case import Case
from results import runs_of
from results_page import markdown

_TOPICS = {
    "LoRA": r"store_keeps.*=lora",
    "One LoRA id, two adapters": r"engines_give_one_lora_id",
    "Salt": r"store_keeps.*=salt",
    "Media": r"store_keeps.*=media\]",
    "Position of media": r"store_keeps.*=media-position",
    "Model": r"store_serves_only_its_own_model",
    "Data type": r"store_is_shared.*=dtype",
    "Layout": r"store_is_shared.*=layout",
    "Block size": r"store_is_shared.*=block",
    "Ranks": r"store_is_shared.*=ranks|evicted_prefix.*ranks=",
    "A saved prefix is hit": r"evicted_prefix_comes_back_from_the_store(?!.*ranks=)",
    "Damaged entry": r"damaged_entry",
    "One rank's entry is lost": r"one_rank_loses_its_entry",
    "Full store": r"full_store",
    "Abort in a load": r"request_ends_while_its_store_loads",
}


def table(folder: Path) -> str:
    baselines = {Path(name).stem: read_baseline(folder / name) for name in runs_of(folder)}
    rows = [["", *(f"`{name}`" for name in baselines)]]
    for topic, pattern in _TOPICS.items():
        cases = [case for case in catalog() if re.match(pattern, case.id)]
        rows.append([topic, *(_outcome(baseline, cases) for baseline in baselines.values())])
    rows.append(["All known failures", *(str(len(b.entries)) for b in baselines.values())])
    return markdown(rows)


def _outcome(baseline: Baseline, cases: list[Case]) -> str:
    if any(case.id in baseline.entries for case in cases):
        return "**fails**"
    is_shared = True in baseline.traits["shares_store"]
    is_run = any(
        case.needs <= set(baseline.capabilities)
        and (is_shared or "shares_store" not in case.traits)
        for case in cases
    )
    return "passes" if is_run else ""
