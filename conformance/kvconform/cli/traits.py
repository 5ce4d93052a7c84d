"""`kvconform traits`."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from typer import Exit

from kvconform.cli import options
from kvconform.cli.guard import guard
from kvconform.cli.run import Keyword

T = TypeVar("T")


def _announced(label: str, items: Sequence[T]) -> Iterator[T]:
    """Where there is no terminal for a progress bar, each pass gets a line."""
    from kvconform.cli.terminal import tracked

    if not sys.stderr.isatty():
        print(f"Trying {len(items)} cases: {label}", file=sys.stderr, flush=True)
    return tracked(label, items, len(items))


def traits(
    impl: options.Impl = "kvref", impl_options: options.ImplOptions = None, keyword: Keyword = ""
) -> None:
    """Find the tightest traits and capabilities under which an implementation passes."""
    with guard():
        from kvconform.catalog import catalog
        from kvconform.cli.measuring import measuring
        from kvconform.diagnose.tightening import Search
        from kvconform.gate.arguments import UsageError
        from kvconform.gate.keywords import matcher
        from kvconform.gate.subjects import load_subject

        with measuring():
            cases = [
                case
                for case in catalog()
                if not case.is_thorough and case.timeout_factor == 1 and case.profile != "config"
            ]
            matches = matcher(keyword)
            chosen, left_out = [], []
            for case in cases:
                if matches(case.id, case.clauses):
                    chosen.append(case)
                else:
                    left_out.append(case)
            if not chosen:
                raise UsageError(f"No case matches -k={keyword}.")
            subject = load_subject(impl, impl_options or ())
            search = Search(subject, chosen, _announced, left_out)
            search.run()
        print(search.declaration())
        if search.failures:
            print(f"\n# {len(search.failures)} cases fail under every declaration:")
            causes = [r.findings[0].clause if r.findings else "error" for r in search.failures]
            for clause, count in Counter(causes).items():
                print(f"#   {clause} x{count}, such as {search.failures[causes.index(clause)].id}")
            raise Exit(1)
