"""Hit rates on the agentic trace at equal memory: the tables and plots of docs/workloads.md."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.plotfile import check_plot_file
from kvconform.perf.workloads.views import plot, table
from kvconform.report.console import PlainConsole

WRITER = "kvconform tools/agentic.py"
COMMON = "--sessions=32 --capacity=512K --capacity=1M --capacity=2M --max-num-turns=1 "
COMMON += "--max-num-turns=2 --json"
VLLM = {
    f"vllm retention={retention}": f"--impl=vllm,retention={retention}"
    for retention in ("every_block", "prompt_end", "32768")
}
SNAPSHOTS = (
    "--set=mamba_state_config.enable_branch_snapshot=true "
    "--set=mamba_state_config.additional_snapshot_offsets_from_end="
)


def share(full: float) -> str:
    return f"--set=pool_ratio=[{full},{1 - full:.2f}]"


def sglang(*shares: float) -> dict[str, str]:
    return {f"sglang {full:.0%}": f"--impl=sglang {share(full)}" for full in shares}


MODELS = {
    "window": "--layers=full,window:1024 --tokens-per-block=64",
    "recurrent": "--layers=full,recurrent --tokens-per-block=512",
}
SWEEPS = {
    "window": {
        "kvref 92%": share(0.92),
        "kvref 92% rewind": f"{share(0.92)} --policy=all_reusable "
        "--set=block_reuse_config.swa_endpoint_rewind_tokens=128",
        **VLLM,
        **sglang(0.85, 0.9, 0.93),
    },
    "recurrent": {
        "kvref 97%": f"{share(0.97)} {SNAPSHOTS}[0,256]",
        "kvref 96% periodic": f"{share(0.96)} {SNAPSHOTS}[128] --policy=per_request "
        "--set=mamba_state_config.periodic_snapshot_interval=32768",
        **VLLM,
        **sglang(0.9, 0.93, 0.95),
    },
}
"""Each label gives the share of memory that full attention gets, where there is a choice."""


def sweep(trace: Path, options: str) -> Any:
    command = [sys.executable, "-m", "kvconform", "sweep", str(trace), *options.split()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def check_outputs(folder: Path) -> None:
    """Raises `NoVerdict` if a file in the way was not written by an earlier run."""
    for model in MODELS:
        check_plot_file(folder / f"{model}.svg")
        numbers = folder / f"{model}.json"
        if numbers.exists() and WRITER.encode() not in numbers.read_bytes():
            raise NoVerdict(f"{numbers} exists, and this script did not write it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the agentic sessions: a file or a folder")
    parser.add_argument("folder", type=Path, help="gets MODEL.json and MODEL.svg")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    try:
        check_outputs(arguments.folder)
    except NoVerdict as error:
        parser.error(str(error))
    for model, shape in MODELS.items():
        rows = []
        for label, options in SWEEPS[model].items():
            results = sweep(arguments.trace, f"{COMMON} {shape} {options}")
            rows += [row | {"impl": label} for row in results["results"]]
        results["results"] = rows
        results["written_by"] = WRITER
        (arguments.folder / f"{model}.json").write_text(json.dumps(results, indent=2))
        plot(results, arguments.folder / f"{model}.svg")
        PlainConsole().print(model, table(results))


if __name__ == "__main__":
    main()
