"""The options of `kvconform run` that pytest lacks, as `--kv-OPTION`."""

from functools import partial

import pytest

from kvconform.gate.arguments import LOAD_TIMEOUT, TIMEOUT, Arguments, parse_options


def add_to(parser: pytest.Parser) -> None:
    add = parser.getgroup(
        "kvconform", "the kvconform suite, with --pyargs kvconform.suite"
    ).addoption
    repeatable = partial(add, action="append", default=[])
    flag = partial(add, action="store_true")
    seconds = partial(add, type=float, metavar="SECONDS")

    add(
        "--kv-impl", metavar="NAME", help="What to test. Without it, the suite's tests are skipped."
    )
    repeatable("--kv-impl-option", metavar="KEY=VALUE", help="Passed to the adapter.")
    add("--kv-device", metavar="D", help="Passed to the adapter, such as cpu or cuda.")
    add("--kv-seed", type=int, default=0, metavar="N", help="Seeds the tokens that cases use.")
    add("--kv-report", metavar="DIR", help="Write report.json and its views in DIR.")

    repeatable("--kv-clause", metavar="ID", help="Only cases that cite this clause.")
    repeatable("--kv-case", metavar="ID", help="Only this case, or all variants of this story.")
    repeatable("--kv-profile", metavar="NAME", help="Only cases of this profile.")
    repeatable("--kv-scenarios", metavar="PATH", help="Also this scenario file or folder.")
    add("--kv-shard", metavar="I/N", help="Only every Nth case, for `kvconform merge` to join.")
    flag("--kv-quick", help="Only a short selection of the cases.")
    flag("--kv-thorough", help="Every variant of each case, and not only every pair of values.")
    seconds("--kv-fuzz", help="Also explore at random, this long in each worker.")

    add("--kv-baseline", metavar="FILE", help="Expect exactly the failures that this file lists.")
    flag("--kv-update-baseline", help="Write the baseline from this run, keeping its reasons.")
    repeatable("--kv-require", metavar="PROFILE", help="Fail its unsupported cases.")
    repeatable("--kv-cov", metavar="PACKAGE", help="Show its lines that no case reached.")
    seconds("--kv-timeout", default=TIMEOUT, help="With -n, fail a case that takes longer.")
    seconds("--kv-load-timeout", default=LOAD_TIMEOUT, help="The limit for importing the adapter.")


def arguments_of(config: pytest.Config) -> Arguments:
    """Raises `UsageError`."""
    given = config.option
    return Arguments(
        given.kv_impl,
        parse_options(given.kv_impl_option),
        device=given.kv_device,
        seed=given.kv_seed,
        clauses=given.kv_clause,
        cases=given.kv_case,
        profiles=given.kv_profile,
        scenarios=given.kv_scenarios,
        required=given.kv_require,
        baseline=given.kv_baseline,
        update_baseline=given.kv_update_baseline,
        shard=given.kv_shard,
        quick=given.kv_quick,
        thorough=given.kv_thorough,
        fuzz=given.kv_fuzz,
        workers=len(config.getoption("tx", [])),
        captures=False,  # pytest does.
        pdb=config.getoption("usepdb", False),
        covered=given.kv_cov,
        timeout=given.kv_timeout,
        load_timeout=given.kv_load_timeout,
    )
