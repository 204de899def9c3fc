"""Matrices that cannot be factorised, and calls that are wrong."""

import pytest
import torch
from torch import linalg

import dotwise
from tests.ops.linalg.support import N, both, definite, general, triangle
from tests.support import INF, NAN, setting


def embedded(small, first, second, device):
    """In the identity, at those two rows and columns."""
    a, places = torch.eye(N, device=device), torch.tensor([first, second], device=device)
    a[places[:, None], places] = torch.as_tensor(small, dtype=torch.float32, device=device)
    return a


@pytest.mark.parametrize(("first", "second"), [(0, 1), (5, 200), (130, 387)])
@pytest.mark.parametrize("copies", [1, 2])
def test_each_member_of_a_batch_has_its_own_info(place, taken, first, second, copies):
    """PyTorch's reports 64818 and 16780. On a GPU, its kernel for a batch passes NaN on as no failure."""
    a = torch.stack([embedded(x, first, second, place) for x in (torch.eye(2), 1, NAN) * copies])
    (lower, info), theirs = both(linalg.cholesky_ex, a)
    assert info.tolist() == theirs[1].tolist() == [0, second + 1, 0 if a.is_cuda else first + 1] * copies
    assert lower[2, first, first].isnan()
    assert (torch.equal(lower[0], a[0]), len(taken)) == (True, 1)


def test_a_matrix_that_tf32_would_make_singular(place):
    """PyTorch's report 48288."""
    r = 1 - 2.0**-13
    with setting("high"):
        (lower, info), _ = both(linalg.cholesky_ex, embedded([[1, r], [r, 1]], 5, 300, place))
    assert (info.item(), lower[300, 300].item()) == (0, 0.015625)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    ("row", "column", "value"), [(300, 300, -1), (300, 7, NAN), (140, 7, INF), (387, 386, 9)]
)
def test_the_first_minor_that_is_not_definite_is_named(place, row, column, value, upper):
    a = definite(place)
    a[row, column] = a[column, row] = value
    ours, _ = both(linalg.cholesky_ex, a, upper=upper)
    assert ours[1].item() == linalg.cholesky_ex(a.cpu(), upper=upper)[1].item() == row + 1


def test_the_first_zero_pivot_is_named_and_the_rest_is_factorised(place):
    a = torch.stack([general(place) for _ in range(3)])
    a[1, :, 200], a[1, :, 300], a[2, 17] = 0, 0, 0
    (lu, _, info), theirs = both(linalg.lu_factor_ex, a)
    assert info.tolist() == theirs[2].tolist() == [0, 201, N]
    assert lu.isfinite().all()


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_value_that_is_not_finite_reaches_only_what_depends_on_it(place, value):
    t, b = triangle(place), torch.randn(N, 72, device=place)
    b[150, 3], t[300, 20] = value, value
    ours = both(linalg.solve_triangular, t, b, upper=False)[0]
    reached = torch.zeros_like(ours, dtype=torch.bool)
    reached[150:, 3] = reached[300:] = True
    assert torch.equal(ours.isfinite(), ~reached)


def singular(a):
    return a.index_fill(-1, torch.tensor([200], device=a.device), 0)


WRONG = {
    "not definite": lambda a: linalg.cholesky(torch.stack([a, -a])),
    "checked": lambda a: linalg.cholesky_ex(singular(a), check_errors=True),
    "singular LU": lambda a: linalg.lu_factor(singular(a)),
    "checked LU": lambda a: linalg.lu_factor_ex(singular(a)[None], check_errors=True),
    "singular inv": lambda a: linalg.inv(singular(a)),
    "singular solve": lambda a: linalg.solve(singular(a), a),
    "singular factor": lambda a: torch.cholesky_inverse(singular(a).cpu()),
    "not square": lambda a: linalg.cholesky(a[1:]),
    "vector": lambda a: linalg.solve_triangular(a, a[0], upper=True),
    "sizes": lambda a: linalg.solve_triangular(a, a[1:], upper=True),
    "side": lambda a: linalg.solve_triangular(a, a[:, 1:], upper=True, left=False),
    "batches": lambda a: torch.cholesky_solve(a.expand(2, -1, -1), a.expand(3, -1, -1)),
    "types": lambda a: torch.cholesky_solve(a.double(), a),
    "long pivots": lambda a: linalg.lu_solve(a, a[0].long(), a),
    "pivots of zero": lambda a: linalg.lu_solve(a.cpu(), torch.zeros(N, dtype=torch.int32), a.cpu()),
    "out": lambda a: linalg.cholesky(a, out=a.int()),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_gets_pytorchs_own_error(place, name):
    a = definite(place)
    with pytest.raises(RuntimeError) as theirs:
        WRONG[name](a)
    with dotwise.enabled("fp16x3"), pytest.raises(theirs.type) as ours:
        WRONG[name](a)
    assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]


def test_what_is_not_covered_stays_pytorchs(place, taken):
    a = definite(place)
    calls = [
        (linalg.cholesky, a.double()),
        (linalg.cholesky, a.cfloat()),
        (linalg.cholesky, a[:255, :255]),
        (linalg.cholesky, a.expand(0, -1, -1)),
        (lambda x: linalg.solve_triangular(x, x[:, :0], upper=True), a),
        (lambda x: linalg.solve_triangular(x, a, upper=True), torch.complex(a, a).conj().imag),
    ]
    assert all(torch.equal(*both(*each)) for each in calls)
    assert torch.equal(*both(linalg.cholesky, a, scheme="bf16x3"))
    with dotwise.enabled("fp16x3", ops=["matmul"]):
        linalg.inv(a)
    assert not taken
