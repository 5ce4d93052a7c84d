"""`kvconform traits`."""

from collections import Counter

from typer import Exit

from kvconform.cli import options
from kvconform.cli.guard import guard


def traits(impl: options.Impl = "kvref", impl_options: options.ImplOptions = None) -> None:
    """Find the tightest traits and capabilities under which an implementation passes."""
    with guard():
        from kvconform.catalog import catalog
        from kvconform.cli.measuring import measuring
        from kvconform.cli.terminal import tracked
        from kvconform.launcher.subjects import load_subject
        from kvconform.tightening import Search

        with measuring():
            quick = [case for case in catalog() if not case.is_thorough and case.patience == 1]
            search = Search(
                load_subject(impl, impl_options or ()),
                (case for case in quick if case.profile != "config"),
                lambda label, some: tracked(label, some, len(some)),
            )
            search.run()
        print(search.declaration())
        if search.failures:
            print(f"\n# {len(search.failures)} cases fail under every declaration:")
            causes = [r.findings[0].clause if r.findings else "error" for r in search.failures]
            for clause, count in Counter(causes).items():
                print(f"#   {clause} x{count}, such as {search.failures[causes.index(clause)].id}")
            raise Exit(1)
