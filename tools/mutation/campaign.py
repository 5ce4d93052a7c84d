"""One run: choose the mutants, judge each, and keep the records."""

import random
import re
import sys
from argparse import Namespace
from functools import cache
from pathlib import Path

from mutation import suite
from mutation.labels import Labels
from mutation.mutants import mutants_of
from mutation.order import CaseOrder
from mutation.reach import record_reach
from mutation.records import Records
from mutation.sources import read_sources

_SAVE_EVERY = 50


def run_campaign(reference: Path, records: Records, labels: Labels, options: Namespace) -> None:
    sources = read_sources(reference)
    mutants = {mutant.key: mutant for source in sources for mutant in mutants_of(source)}
    records.verdicts = {key: found for key, found in records.verdicts.items() if key in mutants}
    # In this order, a run that is interrupted has measured a random sample.
    keys = random.Random(options.seed).sample(sorted(mutants), len(mutants))[: options.sample]
    if options.survivors is not None:
        keys = [
            key
            for key in keys
            if key in records.verdicts
            and not records.verdicts[key].killer
            and (not options.survivors or labels.kind_of(key) in options.survivors)
        ]
    elif options.resume:
        keys = [key for key in keys if key not in records.verdicts]
    keys = [key for key in keys if re.search(options.mutants, key)]
    print(f"Judging {len(keys)} of {len(mutants)} mutants.", file=sys.stderr)

    suite.preload()
    record_reach(sources, records)
    names = {name for name in suite.runs() if re.search(options.cases, name)}
    order = CaseOrder(records, names, options.seed)
    originals = {source.module: source.compile() for source in sources}

    @cache
    def require_original_passes(killer: str) -> None:
        """A case that also fails on the original kills nothing. Old records may not show that."""
        if suite.judge(originals, [(killer, records.seconds[killer])]).outcome != "passed":
            raise SystemExit(f"The original does not pass {killer}.")

    for done, key in enumerate(keys):
        if done % _SAVE_EVERY == 0:
            records.save(options.records)
            print(f"{done} of {len(keys)}", file=sys.stderr)
        mutant = mutants[key]
        codes = {**originals, mutant.source.module: mutant.source.compile(mutant.text)}
        cases = order.cases_for(key, mutant.statement.key)[: options.most_cases]
        verdict = suite.judge(codes, [(name, records.seconds[name]) for name in cases])
        if verdict.killer:
            require_original_passes(verdict.killer)
            order.note_kill(key, verdict.killer, verdict.cases_run)
        earlier = records.verdicts.get(key)
        if verdict.killer or not earlier or verdict.cases_run >= earlier.cases_run:
            records.verdicts[key] = verdict
