"""A run with `--device` can fail: faults are caught there too, and lost copies change replies.

The suite reads and writes in batches on any device that is named, so the CPU shows most of this.
"""

import pytest
from serve import CONTEXT, serving
from serving import DEVICES

from canary_on_device import CACHE, FAMILY
from kvconform import load_implementation
from kvconform.canary.families import FAMILIES
from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS
from kvconform.runner import run_case
from kvconform.server import catalog as server_catalog
from kvconform.server.calibration import calibrate
from kvconform.server.runner import Runner
from kvref.storage.moves import Mover

CASES = {case.id: case for case in catalog()}
WITH_TENSORS = [name for name, fault in FAULTS.items() if fault.base.memory == "tensors"]


@pytest.mark.in_turns(4)
@pytest.mark.parametrize("name", WITH_TENSORS)
@pytest.mark.parametrize("device", DEVICES)
def test_fault_with_tensors_is_caught_on_the_device(device, name):
    fault = FAULTS[name]
    result = run_case(CASES[fault.case], Subject(fault, fault.declare({}), {}, device))
    assert fault.clause in [finding.clause for finding in result.findings], result.reason


@pytest.mark.in_turns(3)
@pytest.mark.parametrize("lost_copy", ["_duplicate", "_offload", "_onboard"])
@pytest.mark.parametrize("device", DEVICES)
def test_canary_depends_on_every_kind_of_copy(device, lost_copy, monkeypatch):
    kvref = load_implementation("kvref")
    with serving(kvref, FAMILIES[FAMILY], CACHE, device=device) as address:
        runner = Runner(calibrate(address, {"pool": str(CONTEXT)}, 30, 30), seed=0)
        monkeypatch.setattr(Mover, lost_copy, lambda *_: None)
        cases = [case for case in server_catalog.catalog() if not case.is_thorough]
        results = (runner.run(case, "none") for case in cases)
        failure = next(result for result in results if result.outcome == "failed")
    assert failure.findings[0].clause == "SERVE-1"
