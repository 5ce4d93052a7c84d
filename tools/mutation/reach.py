"""Finds the statements that each case runs, with a probe before each: far cheaper than tracing."""

import ast
import builtins
import time
from collections.abc import Iterator, Sequence
from types import CodeType

from mutation import suite
from mutation.children import in_child
from mutation.records import Records
from mutation.sources import Source, substitute


class _Prober(ast.NodeTransformer):
    def __init__(self, numbers: dict[ast.AST, int]) -> None:
        self._numbers = numbers

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if node not in self._numbers:
            return node
        probe = ast.parse(f"REACHED[{self._numbers[node]}] = 1").body[0]
        if isinstance(node, ast.FunctionDef):  # Default values matter to each case that calls it.
            node.body.insert(0, probe)
            return node
        return [probe, node]


def record_reach(sources: Sequence[Source], records: Records) -> None:
    """Record which statements each new case runs, and its time. Each must pass on the original."""
    keys: list[str] = []
    codes: dict[str, CodeType] = {}
    for source in sources:
        tree, numbers = ast.parse(source.text), dict[ast.AST, int]()
        for statement in source.statements(tree):
            numbers[statement.node] = len(keys)
            keys.append(statement.key)
        _Prober(numbers).visit(tree)
        codes[source.module] = source.compile(tree)
    names = [name for name in suite.runs() if name not in records.seconds]

    def measure() -> Iterator[tuple[str, float, list[int]]]:
        reached = vars(builtins)["REACHED"] = dict[int, int]()
        substitute(codes)
        for name in names:
            began = time.process_time()
            yield suite.run(name), time.process_time() - began, list(reached)
            reached.clear()

    measured, exit_code = in_child(measure)
    if exit_code:
        raise SystemExit("The suite does not run to its end on the original.")
    # A statement that the records lack counts as run by every case that they have.
    earlier = (1 << len(records.seconds)) - 1
    reach = {key: records.reach.get(key, earlier) for key in keys}
    for name, (outcome, seconds, statements) in zip(names, measured, strict=True):
        if outcome not in ("passed", "cut_short", "unsupported"):
            raise SystemExit(f"On the original, the outcome of {name} is: {outcome}.")
        bit = 1 << len(records.seconds)
        records.seconds[name] = seconds
        for number in statements:
            reach[keys[number]] |= bit
    records.reach = reach
