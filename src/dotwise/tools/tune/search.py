"""The fastest choice for each module within a tolerance, in few runs. It knows nothing of PyTorch.

The rounding errors of different modules are nearly independent, so their squares add up. That lets one run
measure a whole group, and only a group that errs too much is halved. Choices are numbered from 0, the finest.
The 121 modules of GPT-2 medium take 3 runs at a tolerance of 2e-3, and 45 at 4e-4.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, log2, sqrt

FEW = 12
"""The most modules for which each is measured alone."""
CHECKS = 6
"""The most runs that try an assignment."""
TRUSTED = 0.75
"""The share of a group's squared error above which one half leaves the other's lost in the noise."""
CLOSE_ENOUGH = 0.01
"""The share of the time under which a saving is not worth another run."""

Picks = dict[str, int]
"""The choices of the modules that are not at the finest."""


@dataclass(eq=False)
class Group:
    """Modules whose effect on the results has been measured together."""

    names: list[str]
    square: float
    """The squared distance, with these modules alone at the coarsest choice."""

    @property
    def effect(self) -> float:
        """Return the effect of each module in the group, were they alike."""
        return sqrt(self.square / len(self.names))


class Search:
    """One search. A distance is how far a run's results lie from those at the finest choice, normwise."""

    def __init__(
        self, seconds: Mapping[str, Sequence[float]], tolerance: float, run: Callable[[Picks], float]
    ) -> None:
        """Set up a search. `seconds` has each module's time at each choice, and `run` gives the distance from
        the finest."""
        self._seconds, self._tolerance, self._run = seconds, tolerance, run
        self._tried: dict[frozenset[tuple[str, int]], float] = {frozenset(): 0.0}
        # Like layers of all blocks tend to be alike in this too, so they stand together.
        roles = {role: place for place, role in enumerate(dict.fromkeys(map(_role, seconds)))}
        self._names = sorted(
            (x for x in seconds if min(seconds[x]) < seconds[x][0]), key=lambda x: roles[_role(x)]
        )
        self._choices = sorted(
            {x for name in self._names for x, _ in enumerate(seconds[name]) if self._saves(name, x) > 0}
        )
        self._ratios: dict[int, float] = {}
        self.groups: list[Group] = []

    @property
    def most_runs(self) -> int:
        return len(self._choices) + self._for_groups + CHECKS if self._names else 0

    @property
    def _for_groups(self) -> int:
        """Return the most runs that go to measuring groups."""
        count = len(self._names)
        return count if count <= FEW else ceil(min(6 * log2(count), max(4 * log2(count), count / 3)))

    def time(self, picks: Picks) -> float:
        """Return the estimated seconds of all modules under these picks."""
        return sum(seconds[picks.get(name, 0)] for name, seconds in self._seconds.items())

    def distance(self, picks: Picks) -> float:
        """Return the distance under these picks. Each assignment is run once at most."""
        key = frozenset(picks.items())
        if key not in self._tried:
            self._tried[key] = self._run(picks)
        return self._tried[key]

    def best(self) -> Picks:
        """Search, and return the fastest assignment that has been run and was within the tolerance."""
        if self._names:
            squares = {choice: self._square(self._names, choice) for choice in self._choices}
            whole = squares[self._choices[-1]]
            self._ratios = {x: y / whole if 0 < whole < inf else float(y > 0) for x, y in squares.items()}
            if len(self._names) <= FEW:
                self.groups = [Group([name], self._square([name])) for name in self._names]
            else:
                self.groups = [Group(self._names, whole)]
                self._narrow_down()
            self._try_assignments()
        return self._fastest_so_far()

    def _fastest_so_far(self) -> Picks:
        return min(
            (dict(key) for key, found in self._tried.items() if found <= self._tolerance), key=self.time
        )

    def _saves(self, name: str, choice: int) -> float:
        """Return the seconds that a module saves at that choice."""
        return self._seconds[name][0] - self._seconds[name][choice]

    def _square(self, names: list[str], choice: int | None = None) -> float:
        """Return the squared distance with these modules alone at a choice, by default the coarsest."""
        found = self.distance(dict.fromkeys(names, choice or self._choices[-1]))
        return found * found

    def _narrow_down(self) -> None:
        """Halve the groups that keep modules from a faster choice, until the runs for that are spent."""
        last, fastest = len(self._tried) + self._for_groups, self._fill(inf)
        while len(self._tried) + 2 <= last:
            picks = self._fill(self._tolerance**2)
            at_stake = {
                group: sum(self._saves(x, fastest[x]) - self._saves(x, picks.get(x, 0)) for x in group.names)
                for group in self.groups
                if len(group.names) > 1
            }
            if not any(at_stake.values()):
                return
            # The worst first, where a single module is likeliest to be at fault.
            self._halve(max((each for each in at_stake if at_stake[each]), key=lambda each: each.square))

    def _halve(self, group: Group) -> None:
        """Replace a group by its halves. The second is measured only if it cannot be had by subtraction."""
        middle = len(group.names) // 2
        first, second = group.names[:middle], group.names[middle:]
        square = self._square(first)
        rest = group.square - square if square < TRUSTED * group.square < inf else self._square(second)
        place = self.groups.index(group)
        self.groups[place : place + 1] = Group(first, square), Group(second, rest)

    def _fill(self, budget: float) -> Picks:
        """Pick the coarser choices that save most time for their squared error, as far as the budget goes."""
        steps = [
            (group.effect**2 * ratio if ratio else 0, self._saves(name, choice), name, choice)
            for group in self.groups
            for name in group.names
            for choice, ratio in self._ratios.items()
            if self._saves(name, choice) > 0
        ]
        picks, spent, whole = Picks(), dict[str, float](), 0.0
        for square, saved, name, choice in sorted(steps, key=lambda step: step[0] / step[1]):
            more = square - spent.get(name, 0)
            if saved > self._saves(name, picks.get(name, 0)) and (budget == inf or whole + more <= budget):
                picks[name], spent[name], whole = choice, square, whole + more
        return picks

    def _try_assignments(self) -> None:
        """Run likely assignments.

        The sum of squares is only a guide, so each run's result moves the budget.
        """
        budget, fits, fails = self._tolerance**2, 0.0, inf
        for _ in range(CHECKS):
            picks = self._fill(budget)
            found = self.distance(picks)
            fits, fails = (budget, fails) if found <= self._tolerance else (fits, budget)
            hope = self.time(self._fastest_so_far()) - self.time(self._fill(fails))
            if hope <= CLOSE_ENOUGH * self.time({}):
                return
            guess = (
                0.95 * budget * (self._tolerance / found) ** 2
                if 0 < found < inf
                else 4 * budget
                if not found
                else budget / 4
            )
            budget = guess if fits < guess < fails else (fits + fails) / 2 if fails < inf else 1.1 * fits


def _role(name: str) -> str:
    """Return a module's name without its numbers, which like layers of all blocks share."""
    return re.sub(r"\d+", "", name)
