"""The search, on made-up errors whose best assignment is known."""

import numpy
import pytest

from dotwise.tools.tune.search import Search


def searched(errors, seconds, tolerance, scales=(0, 1), combine=numpy.linalg.norm):
    """Returns each module's choice, and the number of runs."""
    runs = []

    def run(picks):
        runs.append(picks)
        return combine([errors[int(name)] * scales[choice] for name, choice in picks.items()])

    search = Search({str(place): each for place, each in enumerate(seconds)}, tolerance, run)
    picks = search.best()
    assert len(runs) <= search.most_runs
    assert not picks or (picks in runs and run(picks) <= tolerance)
    return [picks.get(str(place), 0) for place in range(len(errors))], len(runs) - bool(picks)


@pytest.mark.parametrize("harm", [100, float("inf")])
@pytest.mark.parametrize(
    ("count", "sensitive"), [(5, [0]), (97, [96]), (97, [0, 40, 41]), (1000, [333, 998])]
)
def test_a_few_sensitive_modules_are_found_in_runs_that_go_with_the_logarithm(count, sensitive, harm):
    errors = [harm if place in sensitive else 1 for place in range(count)]
    picks, runs = searched(errors, [(2, 1)] * count, 1.1 * count**0.5)
    assert [place for place, choice in enumerate(picks) if not choice] == sensitive
    assert runs <= 2 + 2 * len(sensitive) * numpy.ceil(numpy.log2(count))


def test_where_all_err_alike_those_that_save_most_are_taken():
    seconds = [(1 + place % 2 * 9, 0.5) for place in range(120)]
    picks, runs = searched([1] * 120, seconds, 60.01**0.5)
    assert (picks, runs < 50) == ([0, 1] * 60, True)


@pytest.mark.parametrize(("combine", "most"), [(sum, 10), (lambda x: sum(x) ** 0.25, 40)])
def test_errors_that_do_not_add_as_squares_are_corrected_by_running(combine, most):
    picks, _ = searched([1] * 64, [(2, 1)] * 64, combine([1] * most) * 1.001, combine=combine)
    assert 0.8 * most <= sum(picks) <= most


def test_a_choice_in_between_serves_a_module_that_cannot_take_the_coarsest():
    picks, _ = searched([1, 100, 1e6], [(3, 2, 1)] * 3, 2, scales=(0, 0.01, 1))
    assert picks == [2, 1, 0]


def test_a_choice_that_is_coarser_and_no_faster_is_never_taken():
    picks, _ = searched([1, 1], [(2, 1, 3), (2, 2, 3)], 100, scales=(0, 0.01, 1))
    assert picks == [1, 0]
