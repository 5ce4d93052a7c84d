"""Regenerates the files that are made from the source, or checks that they are current."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from kvconform.report import baseline, model
from kvconform.scenario import json_schema as scenario_schema
from kvconform.spec import render

ROOT = Path(__file__).resolve().parent.parent


def as_json(produce: Callable[[], object]) -> Callable[[], str]:
    return lambda: json.dumps(produce(), indent=2) + "\n"


GENERATED: dict[str, Callable[[], str]] = {
    "docs/spec.md": render.markdown,
    "schemas/baseline.schema.json": as_json(baseline.json_schema),
    "schemas/report.schema.json": as_json(model.json_schema),
    "schemas/scenario.schema.json": as_json(scenario_schema),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s golden --", description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if one is stale")
    check = parser.parse_args().check

    stale = False
    for name, produce in GENERATED.items():
        path, content = ROOT / name, produce().encode()
        if path.exists() and path.read_bytes() == content:
            continue
        if check:
            stale = True
            print(f"{name} is out of date. Run `nox -s golden`.")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(f"Wrote {name}.")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
