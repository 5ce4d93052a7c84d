"""`kvconform simulate` and `kvconform sweep`."""

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from kvconform.cli import options
from kvconform.cli.guard import guard

if TYPE_CHECKING:
    from kvconform.perf.workloads.formats.reader import Options
    from kvconform.perf.workloads.survey import Survey
    from kvconform.perf.workloads.trace import Trace

_LARGEST_BLOCK = 2**20

Traces = Annotated[
    list[Path],
    Argument(
        metavar="TRACE...",
        help="Files or folders of Mooncake, AIPerf, Dynamo, Bailian, RAGPulse or agentic rows, "
        "gzipped or not. They are read as one trace.",
    ),
]
TokensPerBlock = Annotated[
    int, Option("--tokens-per-block", metavar="N", min=1, max=_LARGEST_BLOCK)
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Set a field of llm_args. Repeatable."),
]
Layers = Annotated[
    str,
    Option(
        "--layers",
        metavar="KIND,...",
        help="The model's kinds of layer, from full, window:TOKENS and recurrent.",
    ),
]
Sessions = Annotated[
    int | None,
    Option(
        "--sessions",
        metavar="N",
        min=1,
        help="Keep at most N sessions open, interleaved by their times. By default requests "
        "follow their timestamps, or else the order of the file.",
    ),
]
SubagentIds = Annotated[
    str | None,
    Option(
        "--subagent-ids",
        metavar="WHOSE",
        help="own or parent: which conversation id a sub-agent's requests have. By default own.",
    ),
]
Retention = Annotated[
    list[str] | None,
    Option(
        "--retention",
        metavar="KEY=VALUE,...",
        help="A priority for some tokens, as in priority=80,seconds=300,requests=parents. "
        "Repeatable.",
    ),
]
Decode = Annotated[bool, Option("--decode", help="Also generate each request's output.")]


def simulate(
    paths: Traces,
    impl: options.Impl = "kvref",
    impl_options: options.ImplOptions = None,
    tokens_per_block: TokensPerBlock = 32,
    capacity: Annotated[
        str | None,
        Option("--capacity", metavar="TOKENS", help="Such as 512K. By default nothing is evicted."),
    ] = None,
    assignments: Assignments = None,
    layers: Layers = "full",
    sessions: Sessions = None,
    hash_block: options.HashBlock = None,
    context_mode: options.ContextMode = None,
    subagent_times: options.SubagentTimes = None,
    subagent_ids: SubagentIds = None,
    retention: Retention = None,
    decode: Decode = False,
    check: Annotated[
        bool, Option("--check", help="Write fingerprints, and check all that each step reads.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Replay a trace on an implementation, and count the tokens that it reuses."""
    with guard():
        from kvconform.cli.measuring import measuring, parse_capacity
        from kvconform.cli.terminal import tracked_passes
        from kvconform.gate.subjects import load_subject
        from kvconform.perf.workloads.formats.reader import Options
        from kvconform.perf.workloads.replay import Replay
        from kvconform.perf.workloads.retention import parse_rules
        from kvconform.perf.workloads.settings import Settings, parse_layers
        from kvconform.perf.workloads.unbounded import replay_unbounded

        with measuring():
            size = None if capacity is None else parse_capacity(capacity)
            rules = parse_rules(retention or ())
            settings = Settings(
                parse_layers(layers), tokens_per_block, size, assignments or (), rules
            )
            for warning in settings.warnings():
                print(warning)
            reading = Options(sessions, hash_block, context_mode, subagent_times, subagent_ids)
            trace, survey = _read(paths, reading, decode=decode)
            if not settings.is_unbounded:
                _warn_of_unknown_overlap(trace)
            if any("per_conversation" in text for text in settings.assignments):
                _warn_of_single_turns(survey)
            subject = load_subject(impl, impl_options or ())
            with tracked_passes(impl, trace.turns) as passes:
                if settings.is_unbounded:
                    totals = replay_unbounded(
                        subject, settings, passes, survey, check=check, decode=decode
                    )
                else:
                    config = settings.config(subject, survey)
                    replay = Replay(subject, config, rules, check=check, decode=decode)
                    totals = replay.run(passes())
        if as_json:
            print(json.dumps({"version": 1, **asdict(totals), "ceiling_tokens": survey.ceiling}))
            return
        print(
            f"{totals.requests:,} requests with {totals.input_tokens:,} input tokens\n"
            f"reused   {totals.reused_tokens:,} ({totals.hit_rate:.1%})\n"
            f"ceiling  {survey.ceiling:,} ({survey.ceiling / survey.input_tokens:.1%})"
        )
        if totals.refused_requests:
            print(f"{totals.refused_requests:,} requests found no room, and count as misses.")
            if any(layer.kind == "window" for layer in settings.layers):
                print("A window's pool must hold a whole step. Try --set max_num_tokens=N.")
        if check:
            print("Every read held the right KV.")


def _read(paths: list[Path], reading: "Options", *, decode: bool) -> tuple["Trace", "Survey"]:
    from kvconform.cli.terminal import tracked_passes
    from kvconform.perf.workloads.files import files_at
    from kvconform.perf.workloads.survey import survey_of
    from kvconform.perf.workloads.trace import read_trace

    with tracked_passes("reading files", files_at(paths)) as passes:
        trace = read_trace(passes(), reading)
        survey = survey_of(trace.turns, decode=decode)
    for warning in trace.warnings:
        print(warning)
    return trace, survey


def _warn_of_unknown_overlap(trace: "Trace") -> None:
    if trace.has_unknown_overlap:
        print(
            "warning: the trace does not say when its sessions begin, so they are replayed in the "
            "order of the file. Sessions that overlap compete for the cache, and reuse less. "
            "Pass --sessions with the number that run at a time."
        )


def _warn_of_single_turns(survey: "Survey") -> None:
    if not survey.has_conversations:
        print(
            "warning: the trace has no conversations of more than one turn, so it says nothing "
            "about per_conversation and max_num_turns."
        )


def _can_plot(path: Path | None) -> Path | None:
    if path and not find_spec("matplotlib"):
        raise BadParameter("it needs matplotlib: pip install matplotlib.")
    return path


def sweep(
    paths: Traces,
    impls: options.Impls = None,
    tokens_per_block: TokensPerBlock = 32,
    capacities: Annotated[
        list[str] | None,
        Option(
            "--capacity", metavar="TOKENS", help="Repeatable. By default up to five powers of two."
        ),
    ] = None,
    policies: Annotated[
        list[str] | None, Option("--policy", metavar="NAME", help="Repeatable. By default all.")
    ] = None,
    turns: Annotated[
        list[int] | None,
        Option("--max-num-turns", metavar="N", min=1, help="Repeatable. By default 1, 2 and 4."),
    ] = None,
    assignments: Assignments = None,
    layers: Layers = "full",
    sessions: Sessions = None,
    hash_block: options.HashBlock = None,
    context_mode: options.ContextMode = None,
    subagent_times: options.SubagentTimes = None,
    subagent_ids: SubagentIds = None,
    retention: Retention = None,
    decode: Decode = False,
    picture: Annotated[
        Path | None,
        Option("--plot", metavar="FILE", callback=_can_plot, help="Also draw an SVG, PNG or PDF."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Replay a trace under each policy, max_num_turns and capacity, and compare the hit rates."""
    with guard():
        from kvconform.cli.measuring import measuring, parse_capacity
        from kvconform.cli.terminal import tracked_passes
        from kvconform.gate.subjects import load_subject
        from kvconform.perf.workloads import views
        from kvconform.perf.workloads.formats.reader import Options
        from kvconform.perf.workloads.plotfile import check_plot_file
        from kvconform.perf.workloads.retention import parse_rules
        from kvconform.perf.workloads.settings import Settings, parse_layers
        from kvconform.perf.workloads.sweep import (
            TURNS,
            Grid,
            capacities_for,
            parse_policies,
            run_sweep,
        )
        from kvconform.report.console import PlainConsole

        with measuring():
            if picture:
                check_plot_file(picture)
            rules = parse_rules(retention or ())
            settings = Settings(
                parse_layers(layers), tokens_per_block, None, assignments or (), rules
            )
            sizes = [parse_capacity(text) for text in capacities or ()]
            chosen_policies = parse_policies(policies or ())
            for warning in settings.warnings():
                print(warning)
            reading = Options(sessions, hash_block, context_mode, subagent_times, subagent_ids)
            trace, survey = _read(paths, reading, decode=decode)
            _warn_of_unknown_overlap(trace)
            _warn_of_single_turns(survey)
            subjects = {impl: load_subject(impl) for impl in impls or ["kvref"]}
            grid = Grid(sizes or capacities_for(survey), chosen_policies, turns or TURNS)
            points = list(grid.points(subjects, settings, survey))
            with tracked_passes("sweep", trace.turns, len(points)) as passes:
                results = run_sweep(points, passes, survey, decode=decode)
        if as_json:
            print(json.dumps(results, indent=2))
        else:
            PlainConsole().print(views.table(results), "", views.bars(results))
        if picture:
            with measuring():
                views.plot(results, picture)
