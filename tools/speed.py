"""The whole-request figures of `kvconform bench --json`, as a Markdown table and as a plot.

Given several runs, a time is their median, and a ratio is their range. The first implementation is
the yardstick. The time of a peer leaves out its stand-ins for GPU kernels.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure


class Load(NamedTuple):
    operation: str
    tokens: int
    requests: int


Times = dict[Load, dict[str, list[float]]]
"""By implementation, the microseconds for a request in each run."""


def read_times(files: Iterable[Path]) -> Times:
    times: Times = defaultdict(lambda: defaultdict(list))
    for file in files:
        for row in json.loads(file.read_bytes())["results"]:
            if row["operation"] in ("request", "trace"):
                load = Load(row["operation"], row["tokens"], row["requests"])
                times[load][row["impl"]].append(row.get("without_stand_in", row)["microseconds"])
    return times


def table(times: Times) -> Iterator[str]:
    ours, *peers = next(iter(times.values()))
    yield f"| Prompt tokens | Batch | {ours}, µs | {' | '.join(peers)} |"
    yield "|--:" * (3 + len(peers)) + "|"
    for load, runs in times.items():
        tokens = "The trace" if load.operation == "trace" else f"{load.tokens:,}"
        cells = [tokens, str(load.requests), f"{median(runs[ours]):,.0f}"]
        for peer in peers:
            ratios = [theirs / own for theirs, own in zip(runs[peer], runs[ours], strict=True)]
            cells.append(" to ".join(dict.fromkeys(f"{r:.1f}" for r in (min(ratios), max(ratios)))))
        yield f"| {' | '.join(cells)} |"


def plot(times: Times, path: Path) -> None:
    grid = {load: runs for load, runs in times.items() if load.operation == "request"}
    batches = sorted({load.requests for load in grid})
    with rc_context({"text.parse_math": False, "svg.hashsalt": "", "svg.fonttype": "none"}):
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
        for axes, batch in zip(panels, batches, strict=True):
            line = {load.tokens: runs for load, runs in grid.items() if load.requests == batch}
            for impl, marker in zip(next(iter(line.values())), "osD^v", strict=False):
                milliseconds = [median(runs[impl]) / 1000 for runs in line.values()]
                axes.plot(list(line), milliseconds, marker=marker, label=impl)
            axes.set(title=f"batch of {batch}", xlabel="prompt tokens", xscale="log")
            axes.set_xticks(list(line), [f"{tokens:,}" for tokens in line])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        panels[0].set(ylabel="host time for a request (ms)", ylim=(0, None))
        panels[-1].legend(frameon=False)
        with path.open("xb") as file:
            figure.savefig(file, format=path.suffix.removeprefix("."), metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="a file that does not exist yet")
    arguments = parser.parse_args()
    if arguments.plot and arguments.plot.exists():
        parser.error(f"{arguments.plot} exists")
    times = read_times(arguments.runs)
    if not times:
        parser.error("these runs have timed no whole request")
    print(*table(times), sep="\n")
    if arguments.plot:
        plot(times, arguments.plot)


if __name__ == "__main__":
    main()
