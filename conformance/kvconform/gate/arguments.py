"""What the user asked for."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvconform.loading import is_address

TIMEOUT = 30.0
LOAD_TIMEOUT = 300.0
LONGEST_TIMEOUT = 1_000_000

RUN_COMMAND = "KVCONFORM_RUN_COMMAND"
"""Set by a wrapper, such as the nox session, to what its users type for `kvconform run`."""


class UsageError(Exception):
    """The arguments describe no run."""


@dataclass(frozen=True)
class Arguments:
    impl: str
    options: dict[str, str] = field(default_factory=dict)
    is_impl_given: bool = True
    """False if `impl` is only the default."""
    device: str | None = None
    seed: int = 0
    clauses: Sequence[str] = ()
    cases: Sequence[str] = ()
    profiles: Sequence[str] = ()
    files: Sequence[str] = ()
    """Scenario files, to run instead of the catalog."""
    scenarios: Sequence[str] = ()
    """Scenario files and folders, to run beside the catalog."""
    keyword: str = ""
    required: Sequence[str] = ()
    """Profiles in which an unsupported case fails."""
    baseline: str | None = None
    update_baseline: bool = False
    shard: str | None = None
    """`I/N`."""
    quick: bool = False
    thorough: bool = False
    fuzz: float | None = None
    """How many seconds each worker explores, besides the cases."""
    workers: int | None = None
    """`None` asks for the default. With 0 the cases run in the controller's own process."""
    captures: bool = True
    pdb: bool = False
    covered: Sequence[str] = ()
    """Packages whose lines are counted."""
    exit_first: bool = False
    timeout: float = TIMEOUT
    load_timeout: float = LOAD_TIMEOUT

    @property
    def is_gated(self) -> bool:
        """Whether the run's failures meet a baseline: now, or perhaps when shards are merged."""
        return self.baseline is not None or self.shard is not None

    @property
    def is_for_a_server(self) -> bool:
        return is_address(self.impl)

    def check(self) -> None:
        if self.is_for_a_server:
            self._check_for_a_server()
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"-n must be at least 0, not {self.workers}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.update_baseline and self.baseline is None:
            raise UsageError("--update-baseline needs --baseline FILE.")
        is_filtered = self.clauses or self.cases or self.profiles or self.keyword or self.quick
        if self.update_baseline and (is_filtered or self.exit_first):
            raise UsageError(
                "--update-baseline needs a run of every case. "
                "Leave out --clause, --case, --profile, --quick, -k and -x."
            )
        if self.quick and self.thorough:
            raise UsageError("--quick and --thorough ask for different cases. Choose one.")
        if self.shard is not None and self.fuzz is not None:
            raise UsageError("--fuzz is no part of a gate, so it takes no --shard. Vary --seed.")
        if self.update_baseline and self.shard:
            raise UsageError("One shard cannot update a baseline. `kvconform merge` can.")
        if self.update_baseline and self.fuzz is not None:
            raise UsageError(
                "--fuzz finds other failures in every run, so no baseline can list them."
            )
        limits = {
            "--timeout": self.timeout,
            "--load-timeout": self.load_timeout,
            "--fuzz": self.fuzz,
        }
        for flag, seconds in limits.items():
            if seconds is not None and not 0 < seconds <= LONGEST_TIMEOUT:
                raise UsageError(
                    f"{flag} must be above 0 and at most {LONGEST_TIMEOUT}, not {seconds:g}."
                )

    def _check_for_a_server(self) -> None:
        if (self.workers or 0) > 1:
            raise UsageError("A server's cases run one at a time, so -n is at most 1.")
        if self.pdb or self.covered or self.device is not None:
            raise UsageError("--pdb, --cov and --device are for an adapter, and not for a server.")

    def rerun(self, case: str, file: str | None) -> str:
        """The shell command that runs one case again, from the same folder."""
        words = [f"--impl={self.impl}"]
        words += [f"--impl-option={key}={value}" for key, value in self.options.items()]
        words.append(f"--seed={self.seed}")
        if self.device is not None:
            words.append(f"--device={self.device}")
        if self.timeout != TIMEOUT:
            words.append(f"--timeout={self.timeout:g}")
        if self.load_timeout != LOAD_TIMEOUT:
            words.append(f"--load-timeout={self.load_timeout:g}")
        if file is not None:
            path = f"./{file}" if file.startswith("-") else file
            return shlex.join(["kvconform", "replay", path, *words])
        words += [f"--require={profile}" for profile in self.required]  # `replay` has no gate.
        command = os.environ.get(RUN_COMMAND, "kvconform run")
        return f"{command} {shlex.join(words)} --case={shlex.quote(case)}"


def parse_options(pairs: Iterable[str]) -> dict[str, str]:
    """The `--impl-option` values. A key that is given twice keeps its last value."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"--impl-option takes KEY=VALUE, not {pair!r}.")
        options[key] = value
    return options


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if match and 1 <= int(match[1]) <= int(match[2]):
        return int(match[1]), int(match[2])
    raise UsageError(f"--shard takes I/N, with I from 1 to N, not {text!r}.")
