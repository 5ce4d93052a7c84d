"""`-k`: words joined by `and`, `or`, `not` and parentheses, as in pytest."""

import ast
import re
from collections.abc import Callable, Iterable

from kvconform.gate.arguments import UsageError

_SYNTAX = {"and", "or", "not", "(", ")"}


def _has(text: str, word: str) -> bool:
    """A number that ends the word after `=` or `-` is whole: `block=1` is not in `block=16`."""
    ends_with_a_number = re.search(r"[=-]\d+$", word)
    return re.search(re.escape(word) + (r"(?!\d)" if ends_with_a_number else ""), text) is not None


def matcher(expression: str) -> Callable[[str, Iterable[str]], bool]:
    """Return a function that says whether a case's id and clauses match the expression.

    A word matches if they contain it, in upper or lower case. It may hold `=`, `,` and brackets.
    """
    tokens = re.findall(r"[()]|[^\s()]+", expression) or [""]
    # Python parses it. Each word becomes a tuple, as two strings side by side would be joined.
    source = " ".join(token if token in _SYNTAX else f"({token.casefold()!r},)" for token in tokens)

    def holds(node: ast.expr, text: str) -> bool:
        match node:
            case ast.Tuple([ast.Constant(str(word))]):
                return _has(text, word)
            case ast.UnaryOp(operand=operand):
                return not holds(operand, text)
            case ast.BoolOp(join, values):
                found = [holds(value, text) for value in values]
                return all(found) if isinstance(join, ast.And) else any(found)
        raise SyntaxError

    try:
        tree = ast.parse(source, mode="eval").body
        holds(tree, "")
    except (SyntaxError, RecursionError, MemoryError):
        message = (
            f"-k takes words joined by `and`, `or`, `not` and parentheses, not {expression!r}."
        )
        raise UsageError(message) from None
    return lambda case_id, clauses: holds(tree, " ".join([case_id, *clauses]).casefold())
