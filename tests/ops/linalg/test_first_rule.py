import torch
from torch import linalg

from tests.first_rule import Case, check, each_way, randn


def dominant(n):
    """It is well conditioned, and as a lower triangle it stands for a positive definite matrix."""
    return randn(n, n) / n**0.5 + 4 * torch.eye(n, device=randn().device)


def triangular(t, b):
    return linalg.solve_triangular(t, b, upper=False)


CASES = {
    "triangular": Case(triangular, lambda: [dominant(4096), randn(4096, 4096)], gradients=False),
    "cholesky": Case(
        lambda a, b: torch.cholesky_solve(b, linalg.cholesky_ex(a)[0]),
        lambda: [dominant(8192), randn(8192, 128)],
        gradients=False,
        spoiled=(1,),
    ),
    "lu": Case(
        lambda a, b: linalg.solve_ex(a, b)[0],
        lambda: [dominant(8192), randn(8192, 128)],
        gradients=False,
        spoiled=(1,),
    ),
}


@each_way(CASES)
def test_a_factorisation_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)
