"""The only process in which an adapter's code runs."""

import faulthandler
import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kvconform.driver.config import Subject
from kvconform.fuzz.exploration import SLICE_SECONDS
from kvconform.launcher.arguments import UsageError
from kvconform.launcher.declarations import declaration_of
from kvconform.launcher.journal import Finished, Journal, Loaded, LoadFailed, Loading, Started
from kvconform.launcher.selection import select
from kvconform.launcher.workspace import Workspace, tail
from kvconform.loading import LoadError, load_implementation
from kvconform.results import CaseResult
from kvconform.runner import run_and_reproduce, run_case
from kvconform.sim.case import Case

APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Worker:
    """Loads the adapter once, then runs the cases that it is dealt."""

    def __init__(self, name: str, workspace: Workspace) -> None:
        plan = workspace.plan()
        self._name = name
        self._arguments = plan.arguments
        self._journal = Journal(workspace.journal)
        self._output_path = workspace.output(name)
        self._output = os.open(self._output_path, APPEND)
        self._stacks = os.open(workspace.stacks(name), APPEND)
        for standard_stream in (1, 2):
            os.dup2(self._output, standard_stream)
        faulthandler.enable(self._stacks)

        self._journal.append(Loading(name))
        try:
            with self._deadline(self._arguments.load_timeout):
                os.chdir(plan.folder)
                self._subject = self._load()
                self._cases = select(replace(self._arguments, thorough=True, shard=None)).cases
        except (LoadError, UsageError) as error:
            self._journal.append(LoadFailed(str(error)))
            raise
        gc.freeze()  # Collections need not walk the backend's modules and the catalog again.

    def run(self, case_id: str) -> None:
        os.ftruncate(self._output, 0)
        self._journal.append(Started(self._name, case_id))
        case, is_file = self._cases[case_id], bool(self._arguments.files)
        if is_file:
            result = self._run(case)
        else:
            blames = bool(self._subject.declaration.connector)
            result = run_and_reproduce(case, self._run, self._arguments.seed, blames=blames)
        output = tail(self._output_path) if result.outcome in ("failed", "error") else ""
        self._journal.append(Finished(self._name, _with_plain_traits(result), output))

    def _run(self, case: Case) -> CaseResult:
        exploring = SLICE_SECONDS if case.is_random and self._arguments.fuzz else 0
        with self._deadline(self._arguments.timeout * case.patience + exploring):
            return run_case(case, self._subject)

    def _load(self) -> Subject:
        arguments = self._arguments
        implementation = load_implementation(arguments.impl)
        declared = declaration_of(implementation, arguments.options)
        capabilities = sorted(capability.value for capability in declared.capabilities)
        sizes = None if declared.block_sizes is None else sorted(declared.block_sizes)
        self._journal.append(
            Loaded(
                self._name,
                declared.name,
                declared.version,
                capabilities,
                sizes,
                declared.warnings,
                declared.device,
                declared.connector,
            )
        )
        return Subject(
            implementation, declared, arguments.options, arguments.device, arguments.seed
        )

    @contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        # faulthandler's watchdog needs no GIL, so it also ends a hang inside an extension.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stacks)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def _with_plain_traits(result: CaseResult) -> CaseResult:
    """Traits are the adapter's own objects, and the launcher must not import it to read them."""
    text = json.dumps(result.traits, default=str)
    return replace(result, traits=json.loads(text))
