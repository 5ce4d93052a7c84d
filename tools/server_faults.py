"""Puts each fault behind the example server, and counts those that a run on its URL catches."""

import argparse
import json
import logging
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "server"))

from serve import CACHE, CONTEXT, serving

from kvconform.canary.families import FAMILIES
from kvconform.catalog import catalog
from kvconform.faults import FAULTS, Fault, Variant
from kvconform.loading import LoadError
from kvconform.protocol import Capability
from kvconform.server import catalog as server_catalog
from kvconform.server.calibration import calibrate
from kvconform.server.checks import violations_of
from kvconform.server.runner import why_unsupported
from kvconform.sim.case import Case

CASES = {case.id: case for case in catalog()}
PATIENCE = 5
USED = {
    Capability.BRANCH_SNAPSHOTS,
    Capability.CACHED_PAGES,
    Capability.CONVERSATIONS,
    Capability.COPY_ON_PARTIAL_REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.HOST_TIER,
    Capability.LORA,
    Capability.PARTIAL_REUSE,
    Capability.POLICIES,
    Capability.PROBE,
    Capability.RECURRENT,
    Capability.REUSE,
    Capability.SALT,
    Capability.WINDOW,
}
"""What the server asks of a manager. With probes and lists, a case merely looks at one."""
MISSED, UNCALIBRATED = "missed", "no verdict"


def why_out_of_reach(fault: Fault) -> str | None:
    if unused := CASES[fault.case].needs - USED:
        return min(capability.value for capability in unused)
    return "tensors" if fault.base.memory == "tensors" else None


def setting_of(case: Case) -> tuple[str, str]:
    """The family and the cache's settings that are nearest to those of the fault's own case."""
    kinds = {layer.kind for layer in case.config.layers}
    family = "lfm2" if "recurrent" in kinds else "gemma3" if "window" in kinds else "llama"
    own = case.config.llm_args["kv_cache_config"]
    cache = {key: own[key] for key in own.keys() - CACHE.keys() - {"pool_ratio"}}
    if "host_cache_size" in cache:
        cache["host_cache_size"] = 4 * CONTEXT * 16 * len(FAMILIES[family].layers)
    if "mamba_state_config" in cache:
        scale = int(CACHE["tokens_per_block"]) / case.config.block
        cache["mamba_state_config"] = _scaled(cache["mamba_state_config"], scale)
    return family, json.dumps(cache, sort_keys=True)


def _scaled(value: Any, scale: float) -> Any:
    if isinstance(value, dict):
        return {key: _scaled(each, scale) for key, each in value.items()}
    if isinstance(value, list):
        return [_scaled(each, scale) for each in value]
    return value if isinstance(value, bool) or value <= 1 else max(1, round(value * scale))


@cache
def first_failure(implementation: Fault | Variant, family: str, settings: str) -> str:
    with serving(implementation, FAMILIES[family], json.loads(settings)) as address:
        try:
            server = calibrate(address, {"pool": str(CONTEXT)}, PATIENCE, PATIENCE)
        except LoadError:
            return UNCALIBRATED
        for case in server_catalog.catalog():
            (requests,) = case.scenarios(server, 0)
            if case.is_thorough or why_unsupported(server, case, requests):
                continue
            if violations := violations_of(server, requests):
                return f"{violations[0].finding.clause} in {case.id}"
    return MISSED


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s server_faults --", description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", choices=[[], *FAULTS])
    logging.disable(logging.WARNING)
    counts: Counter[str] = Counter()
    for fault in [FAULTS[name] for name in parser.parse_args().ids or FAULTS]:
        setting = setting_of(CASES[fault.case])
        if unused := why_out_of_reach(fault):
            kind, detail = "out of reach", f"needs {unused}"
        elif (found := first_failure(fault, *setting)) in (MISSED, UNCALIBRATED):
            kind, detail = found, ""
        elif (alarm := first_failure(fault.base, *setting)) != MISSED:
            kind, detail = "FALSE ALARM", f"{fault.base.id}: {alarm}, with {setting}"
        else:
            kind, detail = "caught", found
        counts[kind] += 1
        print(f"{fault.id:44} {fault.clause:10} {setting[0]:7} {kind} {detail}", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in counts.most_common()))
    return int("FALSE ALARM" in counts)


if __name__ == "__main__":
    sys.exit(main())
