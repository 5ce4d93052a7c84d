"""Samples as figures: JSON, and a table in which the first implementation is the yardstick."""

import platform
from collections.abc import Mapping
from statistics import fmean, median, quantiles
from typing import Any

from rich.table import Table

from kvconform.perf.bench.plan import Plan
from kvconform.perf.bench.timing import Series, Stopwatch

Results = dict[str, Any]


def summarise(watch: Stopwatch, memory: Mapping[str, Mapping[int, int]], plan: Plan) -> Results:
    return {
        "version": 1,
        "python": platform.python_version(),
        "clock": "cpu" if plan.is_cpu_time else "wall",
        "fill_tokens": plan.fill_tokens,
        "reply_tokens": plan.reply_tokens,
        "results": [_row(watch, series) for series in watch.samples],
        "floor": [{"tokens": n, "microseconds": median(times)} for n, times in watch.floor.items()],
        "memory": [
            {"impl": impl, "tokens_per_block": block, "bytes_per_block": size}
            for impl, sizes in memory.items()
            for block, size in sizes.items()
        ],
    }


def _row(watch: Stopwatch, series: Series) -> dict[str, Any]:
    samples = watch.samples[series]
    low, middle, high = (round(value, 3) for value in _quartiles(samples))
    figures = {
        "microseconds": middle,
        "quartiles": [low, high],
        "mean": round(fmean(samples), 3),
        "samples": len(samples),
    }
    rest = watch.without_stand_in.get(series, samples)
    if rest != samples:
        figures["without_stand_in"] = {
            "microseconds": round(median(rest), 3),
            "mean": round(fmean(rest), 3),
        }
    hit = {"reused_tokens": watch.hits[series]} if series in watch.hits else {}
    return series._asdict() | figures | hit | {"direct": series.impl in watch.direct}


def _quartiles(samples: list[float]) -> list[float]:
    """A batch of one request is released once, and `quantiles` refuses a single sample."""
    return quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3


def tables(results: Results) -> list[Table]:
    sizes = dict.fromkeys(row["tokens_per_block"] for row in results["results"])
    return [_table(results, block) for block in sizes]


def _table(results: Results, block: int) -> Table:
    rows = [row for row in results["results"] if row["tokens_per_block"] == block]
    impls = list(dict.fromkeys(row["impl"] for row in rows))
    floor = {row["tokens"]: row["microseconds"] for row in results["floor"]}
    adapted = {row["impl"] for row in rows if not row["direct"]}
    table = Table(
        title=f"Blocks of {block}: median microseconds, ± half the interquartile range",
        caption=f"In brackets: as a multiple of {impls[0]}. Floors: the time of {impls[0]} as a "
        "multiple of array.fromlist on the prompt."
        + (" *: timed with its adapter." if adapted else ""),
        box=None,
    )
    table.add_column("operation", no_wrap=True)
    for heading in (
        "tokens",
        *(f"{impl}*" if impl in adapted else impl for impl in impls),
        "floors",
    ):
        table.add_column(heading, justify="right")
    lines: dict[tuple[str, int, int], dict[str, Any]] = {}
    for row in rows:
        lines.setdefault((row["operation"], row["tokens"], row["requests"]), {})[row["impl"]] = row
    for (operation, tokens, requests), line in lines.items():
        first = line.get(impls[0], {}).get("microseconds")
        cells = [_time(line.get(impl), first if impl != impls[0] else None) for impl in impls]
        converts = first and operation.startswith(("cold", "cached", "probe"))
        floors = f"{first / floor[tokens]:.1f}" if converts else ""
        size = (
            f"{requests} x {tokens:,}" if requests > 1 or "decode" in operation else f"{tokens:,}"
        )
        # This operation's name is too wide for a terminal, and its row follows that of its decode.
        label = "  then release" if operation.startswith("release_after_decode") else operation
        table.add_row(label, size, *cells, floors)
        rests = [_without_stand_in(line.get(impl, {}), first) for impl in impls]
        if any(rests):
            table.add_row("  no stand-in", "", *rests)
    memory = {
        row["impl"]: row["bytes_per_block"]
        for row in results["memory"]
        if row["tokens_per_block"] == block
    }
    if memory:
        first = memory[impls[0]]
        others = [f"{memory[impl]:,}{_ratio(memory[impl], first)}" for impl in impls[1:]]
        table.add_row("bytes/block", "", f"{first:,}", *others)
    return table


def _time(row: Mapping[str, Any] | None, yardstick: float | None) -> str:
    if row is None:
        return "unsupported"
    middle, (low, high) = row["microseconds"], row["quartiles"]
    missed = " no hit" if row.get("reused_tokens") == 0 else ""
    return f"{middle:,.0f} ±{(high - low) / 2 / middle:.0%}{_ratio(middle, yardstick)}{missed}"


def _without_stand_in(row: Mapping[str, Any], yardstick: float | None) -> str:
    if "without_stand_in" not in row:
        return ""
    middle = row["without_stand_in"]["microseconds"]
    return f"{middle:,.0f}{_ratio(middle, yardstick)}"


def _ratio(value: float, yardstick: float | None) -> str:
    if not yardstick:
        return ""
    return f" ({value / yardstick:.{1 if value >= 2 * yardstick else 2}f}x)"
