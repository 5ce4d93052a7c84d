"""The results of a sweep as a table, as bars in the terminal, and as a picture."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

from rich.bar import Bar
from rich.table import Table

from kvconform.perf.workloads.plotfile import CREATOR, write_plot_file

Results = Mapping[str, Any]
Curves = dict[str, dict[int, Mapping[str, Any]]]

_CEILING = "unbounded ceiling"


def table(results: Results) -> Table:
    capacities = _capacities(results)
    shown = Table("", title="Input tokens reused, by capacity in tokens", box=None)
    for capacity in capacities:
        shown.add_column(_short(capacity), justify="right", overflow="fold")
    for label, curve in _curves(results).items():
        shown.add_row(label, *map(_cell, curve.values()))
    shown.add_row(_CEILING, *[f"{_ceiling(results):.1%}"] * len(capacities))
    if any(row["refused_requests"] for row in results["results"]):
        shown.caption = "* Some requests found no room, and count as misses."
    return shown


def bars(results: Results) -> Table:
    ceiling, shown = _ceiling(results), Table(box=None, show_header=False)
    for label, curve in _curves(results).items():
        for index, (capacity, row) in enumerate(curve.items()):
            bar = _bar(row["hit_rate"], ceiling)
            shown.add_row("" if index else label, _short(capacity), bar, _cell(row))
    shown.add_row(_CEILING, "", _bar(ceiling, ceiling), f"{ceiling:.1%}")
    return shown


def plot(results: Results, path: Path) -> None:
    """The file's suffix picks its format."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Labels are users' text and not math, and the same results must give the same SVG.
    with rc_context({"text.parse_math": False, "svg.hashsalt": "", "svg.fonttype": "none"}):
        figure = Figure(figsize=(10, 6), layout="constrained")
        axes = figure.subplots()
        axes.axhline(100 * _ceiling(results), color="black", linestyle=":", label=_CEILING)
        for index, (label, curve) in enumerate(_curves(results).items()):
            rates = [100 * row["hit_rate"] for row in curve.values()]
            axes.plot(
                list(curve), rates, marker="osD^vx+"[index % 7], fillstyle="none", label=label
            )
        capacities = _capacities(results)
        axes.set_xscale("log", base=2)
        axes.set_xticks(capacities, [_short(capacity) for capacity in capacities])
        axes.set(xlabel="capacity (tokens)", ylabel="input tokens reused (%)")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        metadata: dict[str, str | None] = {"Creator": CREATOR}
        if path.suffix == ".svg":
            metadata["Date"] = None
        picture = BytesIO()
        figure.savefig(picture, format=path.suffix.removeprefix("."), metadata=metadata)
    write_plot_file(path, picture.getvalue())


def _ceiling(results: Results) -> float:
    return float(results["ceiling_tokens"] / results["input_tokens"])


def _capacities(results: Results) -> list[int]:
    return sorted({row["capacity"] for row in results["results"]})


def _curves(results: Results) -> Curves:
    curves: Curves = {}
    for row in results["results"]:
        turns = f"max_num_turns={row['max_num_turns']}" if row["max_num_turns"] else None
        label = " ".join(filter(None, (row["impl"], row["policy"], turns)))
        curves.setdefault(label, {})[row["capacity"]] = row
    return curves


def _cell(row: Mapping[str, Any]) -> str:
    mark = "*" if row["refused_requests"] else ""
    return f"{row['hit_rate']:.1%}{mark}"


def _bar(rate: float, ceiling: float) -> Bar:
    return Bar(ceiling or 1, 0, rate, width=24)


def _short(tokens: int) -> str:
    units = ((2**30, "G"), (2**20, "M"), (2**10, "K"), (1, ""))
    return next(f"{tokens // size:,}{unit}" for size, unit in units if tokens % size == 0)
