"""What the tests of attention share: operands, an oracle, and the bound."""

from math import inf

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import dotwise
from dotwise.hardware import devices
from dotwise.numerics.attention import attention_bound
from dotwise.numerics.judge import normwise
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.attention.arguments import Arguments
from dotwise.ops.attention.dropout import with_seed
from dotwise.ops.attention.judge import judge_pass

CLOSE = 2.0**-18
"""A normwise error. Scores of tame operands add up magnitudes of about 8, each within 2^-21 in two pieces."""


def draw(device, queries=70, keys=None, size=32, value_size=None, heads=2, key_heads=None, batch=(1,)):
    keys, key_heads = keys or queries, key_heads or heads
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(*batch, *shape, device=device) for shape in shapes]


def ours(precision):
    return lambda *arguments, **options: dotwise.scaled_dot_product_attention(
        *arguments, **options, precision=precision
    )


def unfused(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def with_gradients(attend, tensors, grad=None, **options):
    """The output, and the gradient of each tensor that is floating point."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    out = attend(*leaves, **options)
    grad = torch.ones_like(out) if grad is None else grad.to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], grad)]


def in_float64(tensors, grad=None, **options):
    return with_gradients(
        unfused, [x.double() if x.is_floating_point() else x for x in tensors], grad, **options
    )


def shares(precision, tensors, grad=None, attend=None, scores=None, **options):
    """Each result's worst error as a share of its bound, or None where nothing can be compared.

    The tensors have four or five dimensions, and only a mask may be broadcast. Its gradient is checked if it
    is not. `scores` limits the heads that are checked.
    """
    query, key, value = tensors[:3]
    grad = torch.randn(*query.shape[:-1], value.shape[-1], device=query.device) if grad is None else grad
    options["enable_gqa"] = query.shape[-3] != key.shape[-3]
    given = Arguments(*tensors, **options)
    with torch.random.fork_rng([query.device] * query.is_cuda):
        x = with_seed(given.operands(given.check()))
    results = with_gradients(attend or ours(precision), tensors, grad, **options)
    whole = len(results) == 5 and results[4].shape == (*query.shape[:-1], key.shape[-2])
    judges = judge_pass(x, None, False, scores) + judge_pass(x, grad, whole, scores)
    tokens = max(key.shape[-2], query.shape[-2] * query.shape[-3] // key.shape[-3])
    unit = devices.matrix_unit(query.device)
    bound = attention_bound(SCHEMES[precision], max(key.shape[-1], value.shape[-1]), tokens, unit)
    errors = (judge.errors(result, bound) for judge, result in zip(judges, results, strict=False))
    return [each and each.share for each in errors]


def assert_within_bound(precision, tensors, grad=None, attend=None, **options):
    found = shares(precision, tensors, grad, attend, **options)
    assert None not in found
    assert max(found) <= 1, found


def kinds_of(x):
    """0 for a number, and 1, 2 and 3 for Inf, -Inf and NaN."""
    return (x == inf) + 2 * (x == -inf) + 3 * x.isnan()


def assert_close(found, exact):
    """For tame operands, at float32's accuracy."""
    assert [x.shape for x in found] == [x.shape for x in exact]
    assert (
        max(normwise([x.detach()], [y.detach().double()]) for x, y in zip(found, exact, strict=True)) < CLOSE
    )
