"""Mutates kvref, and counts the mutants that the conformance suite fails."""

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from mutation.labels import KINDS, Labels
from mutation.records import Records
from mutation.summary import summarize

ROOT = Path(__file__).resolve().parents[2]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s mutation --", description=__doc__)
    add = parser.add_argument
    add("--sample", type=int, metavar="N", help="judge N mutants, drawn by the seed")
    add("--seed", type=int, default=0, help="for the sample and the order of cases")
    add("--most-cases", type=int, metavar="N", help="give up on a mutant after N cases")
    add("--mutants", default="", metavar="REGEX", help="judge only those whose key matches")
    add("--cases", default="", metavar="REGEX", help="try only those whose id matches")
    add("--records", type=Path, default=ROOT / "build/mutation.json", help="where to keep results")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--survivors", nargs="*", choices=KINDS, help="retry all survivors, or these kinds")
    add("--resume", action="store_true", help="judge the mutants that the records lack")
    add("--report", action="store_true", help="print the figures of the records")
    options = parser.parse_args()
    options.records = options.records.resolve()
    options.uses_records = options.resume or options.report or options.survivors is not None
    if options.uses_records and not options.records.exists():
        parser.error(f"there are no records of an earlier run in {options.records}")
    if any(count is not None and count < 1 for count in (options.sample, options.most_cases)):
        parser.error("--sample and --most-cases take a positive number")
    return options


def enter_snapshot(folder: Path) -> None:
    """Copy the code into `folder` and work there.

    Edits to the checkout then do not reach the run, and a mutant's stray files stay in the folder.
    """
    for name in ("conformance", "golden", "reference", "schemas"):
        shutil.copytree(ROOT / name, folder / name)
    sys.path[:0] = [str(folder / "conformance"), str(folder / "reference")]
    tempfile.tempdir = str(folder)
    os.chdir(folder)
    # Thread pools do not survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def main() -> int:
    options = parse_options()
    labels = Labels(Path(__file__).with_name("survivors.txt"))
    records = Records.load(options.records) if options.uses_records else Records()
    if not options.report:
        with tempfile.TemporaryDirectory(prefix="kvconform-mutation-") as folder:
            enter_snapshot(Path(folder))
            # This import loads the suite, which must come from the snapshot.
            from mutation.campaign import run_campaign

            with suppress(KeyboardInterrupt):
                run_campaign(Path(folder, "reference"), records, labels, options)
        records.save(options.records)
    text, meets_target = summarize(records.verdicts, labels)
    print(text)
    return 0 if meets_target else 1


sys.exit(main())
