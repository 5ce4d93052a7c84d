"""`kvconform bench`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvconform.cli import options
from kvconform.cli.guard import guard

if TYPE_CHECKING:
    from kvconform.perf.workloads.formats.reader import Options
    from kvconform.perf.workloads.schedule import Turn


def bench(
    impls: options.Impls = None,
    as_json: options.Json = False,
    block_sizes: Annotated[
        list[int] | None,
        Option("--tokens-per-block", metavar="N", min=1, help="Repeatable. By default 16 and 32."),
    ] = None,
    prompts: Annotated[
        list[int] | None,
        Option("--tokens", metavar="N", min=2, help="Prompt lengths. By default 8192 and 131072."),
    ] = None,
    batches: Annotated[
        list[int] | None,
        Option("--requests", metavar="N", min=1, help="Decode batch sizes. By default 256."),
    ] = None,
    capacity: Annotated[
        str, Option("--capacity", metavar="TOKENS", help="The size of the pool.")
    ] = "1M",
    fill_tokens: Annotated[
        int,
        Option("--fill-tokens", metavar="N", min=2, help="Prompts this long fill the pool."),
    ] = 2048,
    rounds: Annotated[
        int,
        Option("--rounds", metavar="N", min=1, help="How many turns each implementation takes."),
    ] = 8,
    reply_tokens: Annotated[
        int,
        Option(
            "--reply-tokens",
            metavar="N",
            min=0,
            max=2**16,
            help="How many tokens a whole request decodes.",
        ),
    ] = 128,
    trace: Annotated[
        Path | None,
        Option("--trace", metavar="FILE", help="Also serve this trace, 32 requests at a time."),
    ] = None,
    trace_requests: Annotated[
        int,
        Option(
            "--trace-requests",
            metavar="N",
            min=1,
            help="How many of the trace's requests to serve.",
        ),
    ] = 1000,
    hash_block: options.HashBlock = None,
    context_mode: options.ContextMode = None,
    subagent_times: options.SubagentTimes = None,
    times_parts: Annotated[
        bool, Option("--parts/--no-parts", help="Also time each part of a request on its own.")
    ] = True,
    is_cpu_time: Annotated[
        bool, Option("--cpu-time", help="Count this thread's CPU time, for a busy machine.")
    ] = False,
    memory: Annotated[
        bool, Option(help="Also measure memory, in a process for each implementation.")
    ] = True,
) -> None:
    """Time managers side by side: whole requests, and each of their parts."""
    with guard():
        from kvconform.cli.measuring import measuring, parse_capacity
        from kvconform.cli.terminal import progress_bar
        from kvconform.gate.subjects import load_subject
        from kvconform.perf.bench.memory import bytes_per_block
        from kvconform.perf.bench.plan import Plan
        from kvconform.perf.bench.results import summarise, tables
        from kvconform.perf.bench.timing import Stopwatch
        from kvconform.perf.workloads.formats.reader import Options
        from kvconform.report.console import PlainConsole

        # The bar is drawn between rounds. A thread of its own would disturb the clock.
        with measuring(), progress_bar(auto_refresh=False) as bar:
            pool = parse_capacity(capacity)
            reading = Options(
                hash_block=hash_block, context_mode=context_mode, subagent_times=subagent_times
            )
            turns = _turns_of(trace, reading) if trace else ()
            plan = Plan(
                block_sizes=block_sizes or (16, 32),
                prompts=prompts or (8192, 131_072),
                batches=batches or (256,),
                pool=pool,
                fill_tokens=fill_tokens,
                rounds=rounds,
                is_cpu_time=is_cpu_time,
                reply_tokens=reply_tokens,
                times_parts=times_parts,
                trace=turns[:trace_requests],
            )
            subjects = {impl: load_subject(impl) for impl in impls or ["kvref"]}
            watch = Stopwatch(subjects, plan)
            for _ in bar.track(watch.rounds(), watch.total_rounds, description="timing"):
                pass
            sizes = {
                impl: bytes_per_block(impl, plan.sizes_for(subjects[impl]), pool, fill_tokens)
                for impl in (bar.track(subjects, description="memory") if memory else ())
            }
        results = summarise(watch, sizes, plan)
        if as_json:
            print(json.dumps(results, indent=2))
        else:
            for table in tables(results):
                PlainConsole().print(table, "")


def _turns_of(path: Path, reading: "Options") -> Sequence["Turn"]:
    from kvconform.perf.workloads.files import files_at
    from kvconform.perf.workloads.trace import read_trace

    trace = read_trace(files_at([path]), reading)
    for warning in trace.warnings:
        print(warning)
    return trace.turns
