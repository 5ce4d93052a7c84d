"""Regenerates the files that are made from the source, or checks that they are current."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import capabilities_page
import connector_table
import covering
import results_page
from kvconform.catalog import catalog
from kvconform.faults import FAULTS
from kvconform.gate import baseline
from kvconform.llm_args import golden as config
from kvconform.llm_args import manifest
from kvconform.process import messages
from kvconform.report import model
from kvconform.scenario.format import json_schema as scenario_schema
from kvconform.server.scenario import json_schema as server_scenario_schema
from kvconform.spec import render
from kvref.settings import _ACTED_ON

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = "golden/llm_args_golden_manifest.json"
TABLE_MARK = "<!-- Generated from backends/ by `nox -s golden`. -->\n"
TABLES_MARK = "<!-- The rest is generated from reference/kvref/config by `nox -s golden`. -->\n"


def as_json(produce: Callable[[], object]) -> Callable[[], str]:
    return lambda: json.dumps(produce(), indent=2) + "\n"


def config_page() -> str:
    prose = (ROOT / "docs/config.md").read_text(encoding="utf-8").partition(TABLES_MARK)[0]
    return f"{prose}{TABLES_MARK}\n{config.field_tables()}\n{config.ignored_settings(_ACTED_ON)}"


def quick_cases() -> list[str]:
    """The cases that the faults name, less the long ones and those that try every order."""
    named = {fault.case for fault in FAULTS.values() if not fault.case.startswith("every_order")}
    is_short = {case.id: case.timeout_factor == 1 and not case.is_thorough for case in catalog()}
    return sorted(name for name in named if is_short[name])


def with_table(page: str, table: Callable[[], str]) -> Callable[[], str]:
    def produce() -> str:
        before, _, after = (ROOT / page).read_text(encoding="utf-8").split(TABLE_MARK)
        return TABLE_MARK.join([before, f"\n{table()}\n", after])

    return produce


def report_manifest_changes() -> None:
    try:
        changes = manifest.compare(manifest.load(ROOT / MANIFEST), config.manifest())
    except manifest.ManifestError as error:
        print(error)
    else:
        print(manifest.summary(changes) or "No field has changed.")


GENERATED: dict[str, Callable[[], str]] = {
    MANIFEST: lambda: config.manifest().text(),
    "golden/conditions.json": covering.text,
    "golden/quick.json": as_json(quick_cases),
    "docs/capabilities.md": capabilities_page.page,
    "docs/config.md": config_page,
    "README.md": with_table("README.md", results_page.summary),
    "docs/results.md": results_page.page,
    "docs/real-connectors.md": with_table(
        "docs/real-connectors.md", lambda: connector_table.table(ROOT / "backends/connectors")
    ),
    "schemas/kv_cache_config.schema.json": as_json(config.cache_schema),
    "schemas/llm_args.schema.json": as_json(config.llm_args_schema),
    "docs/spec.md": render.markdown,
    "schemas/baseline.schema.json": as_json(baseline.json_schema),
    "schemas/process.schema.json": as_json(messages.json_schema),
    "schemas/report.schema.json": as_json(model.json_schema),
    "schemas/scenario.schema.json": as_json(scenario_schema),
    "schemas/server_scenario.schema.json": as_json(server_scenario_schema),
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
        if name == MANIFEST:
            report_manifest_changes()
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
