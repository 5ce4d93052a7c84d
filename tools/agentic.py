"""Hit rates on the agentic trace at equal memory: the tables and plots of docs/hit-rates.md."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.plotfile import check_plot_file
from kvconform.perf.workloads.views import plot, table
from kvconform.report.console import PlainConsole

WRITER = "kvconform tools/agentic.py"
SNAPSHOTS = (
    "--set=mamba_state_config.enable_branch_snapshot=true "
    "--set=mamba_state_config.additional_snapshot_offsets_from_end="
)


def share(full: float) -> str:
    return f"--set=pool_ratio=[{full},{1 - full:.2f}]"


def vllm(*retentions: str) -> dict[str, str]:
    return {f"vllm retention={value}": f"--impl=vllm,retention={value}" for value in retentions}


def sglang(*shares: float) -> dict[str, str]:
    return {f"sglang {full:.0%}": f"--impl=sglang {share(full)}" for full in shares}


_WINDOW = "--layers=full,window:1024 --tokens-per-block=64"
_RECURRENT = "--layers=full,recurrent --tokens-per-block=512"
_SESSIONS = "--sessions=32 --capacity=512K --capacity=1M --capacity=2M "
_SESSIONS += "--max-num-turns=1 --max-num-turns=2"
_SUBAGENTS = f"--sessions=9 --capacity=256K --capacity=512K --capacity=1M {_WINDOW} {share(0.92)}"
_ONE_ID = "--subagent-ids=parent --policy=per_conversation"
_PER_REQUEST = "--policy=per_request"


class Study(NamedTuple):
    common: str
    """The options of all its sweeps."""
    sweeps: dict[str, str]
    """By its label, the further options of each."""


STUDIES = {
    # A label gives the share of memory that full attention gets, where there is a choice.
    "window": Study(
        f"{_SESSIONS} {_WINDOW}",
        {
            "kvref 92%": share(0.92),
            "kvref 92% rewind": f"{share(0.92)} --policy=all_reusable "
            "--set=block_reuse_config.swa_endpoint_rewind_tokens=128",
            **vllm("every_block", "prompt_end", "32768"),
            **sglang(0.85, 0.9, 0.93),
        },
    ),
    "recurrent": Study(
        f"{_SESSIONS} {_RECURRENT}",
        {
            "kvref 97%": f"{share(0.97)} {SNAPSHOTS}[0,256]",
            "kvref 96% periodic": f"{share(0.96)} {SNAPSHOTS}[128] --policy=per_request "
            "--set=mamba_state_config.periodic_snapshot_interval=32768",
            # vLLM refuses a retention interval for a recurrent model.
            **vllm("every_block", "prompt_end"),
            **sglang(0.9, 0.93, 0.95, 0.97),
        },
    ),
    "subagents": Study(
        _SUBAGENTS,
        {
            "one id": f"{_ONE_ID} --max-num-turns=2 --max-num-turns=4",
            "one id, drop_extended_turns": f"{_ONE_ID} --max-num-turns=2 --max-num-turns=4 "
            "--set=block_reuse_config.drop_extended_turns=true",
            "no retention": _PER_REQUEST,
            "parents kept": f"{_PER_REQUEST} --retention=priority=80,requests=parents",
            "parents kept 60 s": f"{_PER_REQUEST} "
            "--retention=priority=80,seconds=60,requests=parents",
            "sub-agents kept 30 s": f"{_PER_REQUEST} "
            "--retention=priority=80,seconds=30,requests=subagents",
            "heads kept 300 s": f"{_PER_REQUEST} --retention=priority=80,seconds=300,stop=32768",
        },
    ),
}


def sweep(trace: Path, options: str) -> Any:
    command = [sys.executable, "-m", "kvconform", "sweep", str(trace), *options.split()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def check_outputs(folder: Path, studies: list[str]) -> None:
    """Raises `NoVerdict` if a file in the way was not written by an earlier run."""
    for name in studies:
        check_plot_file(folder / f"{name}.svg")
        numbers = folder / f"{name}.json"
        if numbers.exists() and WRITER.encode() not in numbers.read_bytes():
            raise NoVerdict(f"{numbers} exists, and this script did not write it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the agentic sessions: a file or a folder")
    parser.add_argument("folder", type=Path, help="gets STUDY.json and STUDY.svg")
    parser.add_argument(
        "--study", action="append", choices=STUDIES, help="by default window and recurrent"
    )
    arguments = parser.parse_args()
    studies = arguments.study or ["window", "recurrent"]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    try:
        check_outputs(arguments.folder, studies)
    except NoVerdict as error:
        parser.error(str(error))
    for name in studies:
        rows = []
        for label, options in STUDIES[name].sweeps.items():
            results = sweep(arguments.trace, f"--json {STUDIES[name].common} {options}")
            rows += [row | {"impl": label} for row in results["results"]]
        results["results"] = rows
        results["written_by"] = WRITER
        (arguments.folder / f"{name}.json").write_text(json.dumps(results, indent=2))
        plot(results, arguments.folder / f"{name}.svg")
        PlainConsole().print(name, table(results))


if __name__ == "__main__":
    main()
