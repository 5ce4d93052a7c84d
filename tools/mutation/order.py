"""Which cases to try first on a mutant."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import chain, zip_longest

from mutation.records import Records

_LEAST_SECONDS = 0.01


class CaseOrder:
    def __init__(self, records: Records, names: Collection[str], seed: int) -> None:
        self._records = records
        self._spread = _spread({name: records.seconds[name] for name in names}, seed)
        self._specialists_by_module: dict[str, list[str]] = {}
        self._killers: dict[str, Counter[str]] = defaultdict(Counter)
        for key, verdict in records.verdicts.items():
            if verdict.killer and verdict.killer in names:
                self.note_kill(key, verdict.killer, verdict.cases_run)

    def note_kill(self, key: str, killer: str, cases_run: int) -> None:
        """Credit the killer. The more cases had missed the mutant, the more credit it gets."""
        for scope in _scopes(key):
            self._killers[scope][killer] += min(cases_run, 10) ** 2

    def cases_for(self, key: str, statement: str) -> list[str]:
        """Return the cases that run the mutant's statement, with the likeliest killers first.

        They are taken in turn from those that have killed in the same function, in the same module
        and anywhere, from those that run the module's rare statements, and from all cases.
        """
        reaching = self._records.cases_reaching(statement)
        killers = ([name for name, _ in self._killers[s].most_common()] for s in _scopes(key))
        queues = [*killers, self._specialists(key.partition(".")[0]), self._spread]
        turns = zip_longest(*([name for name in queue if name in reaching] for queue in queues))
        return [name for name in dict.fromkeys(chain(*turns)) if name]

    def _specialists(self, module: str) -> list[str]:
        """Cases that run the module's rarely run statements, taking each statement in turn."""
        if module not in self._specialists_by_module:
            statements = [key for key in self._records.reach if key.startswith(f"{module}.")]
            crowds = dict.fromkeys(frozenset(self._records.cases_reaching(s)) for s in statements)
            queues = (
                [name for name in self._spread if name in crowd]
                for crowd in sorted(crowds, key=len)
            )
            names = dict.fromkeys(chain(*zip_longest(*queues)))
            self._specialists_by_module[module] = [name for name in names if name]
        return self._specialists_by_module[module]


def _scopes(key: str) -> tuple[str, ...]:
    """The mutant's function, its module or package, and "" for all of kvref."""
    return key.partition(":")[0], key.partition(".")[0], ""


def _spread(seconds: dict[str, float], seed: int) -> list[str]:
    """Order the cases so that, wherever a run stops, each story has had about the same time."""
    spent: dict[str, float] = defaultdict(float)
    ends = {}
    for name in random.Random(seed).sample(sorted(seconds), len(seconds)):
        story = name.partition("[")[0]
        spent[story] += max(seconds[name], _LEAST_SECONDS)
        ends[name] = spent[story]
    return sorted(ends, key=ends.__getitem__)
