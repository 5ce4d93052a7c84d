"""The example server in a thread, to which a test may give a fault."""

from contextlib import ExitStack

import pytest
from serve import serving

from kvconform import load_implementation
from kvconform.canary.families import FAMILIES
from kvconform.server.calibration import calibrate
from kvconform.server.catalog import catalog
from kvconform.server.runner import Runner


@pytest.fixture
def start():
    """Starts a server, and gives its address."""
    with ExitStack() as stack:

        def start(impl="kvref", family="llama", **cache):
            return stack.enter_context(serving(load_implementation(impl), FAMILIES[family], cache))

        yield start


@pytest.fixture
def runner_for():
    """Calibrates a server, and gives a function that runs a case on it in this process."""
    cases = {case.id: case for case in catalog()}

    def runner_for(address, patience=30, **options):
        runner = Runner(calibrate(address, {"pool": "1024", **options}, patience, 30), seed=0)
        return lambda name, diagnosis="none": runner.run(cases[name], diagnosis)

    return runner_for
