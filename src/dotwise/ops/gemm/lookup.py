"""Check a call and find its route, once for each combination of shapes, strides, precision and device.

A small product takes PyTorch a few microseconds, so a repeated call costs one lookup and no more. The key
holds each operand's `Strided`: its shape, strides and alignment.

A route says who runs a call, and a plan which kernels and tiles. A kernel that has failed is barred from all
routes. An `imitation` is set where Triton's interpreter stands in for a GPU. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine. `regions` tracks the running modules to
which `assign` has given a precision.

`will_do` tells whether PyTorch's kernel is accurate enough under its present setting. `must_be_highest` is
true where PyTorch has switched TF32 off for a step of its own. A route `may_mirror` if B could be A's own
transpose, so that one triangle of the result would do.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import Scheme, level_of, lookup
from dotwise.ops.gemm import arguments
from dotwise.ops.gemm.complex import real_problem
from dotwise.ops.gemm.problem import describe
from dotwise.ops.gemm.route import Route, can_mirror, route_problem
from dotwise.runtime import regions
from dotwise.runtime.dtypes import TRITON_TYPES
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine, find_machine, imitation_for
from dotwise.runtime.settings import must_be_highest, setting_in_force, will_do
from dotwise.runtime.shapes import Strided
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES

ROUTED_DTYPES = (torch.float32, torch.complex64)


class _Traits(NamedTuple):
    """All of one tensor that a route may depend on. `tensor_traits` makes it a plain tuple, for speed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    strides: tuple[int, ...] = ()
    misalignment: int | None = 0
    """The tensor's address modulo 16, or None if it has no memory of its own."""

    @property
    def turned(self) -> "_Traits":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])


def tensor_traits(x: Tensor) -> tuple:
    """Return a tensor's `_Traits` as a plain tuple."""
    if x.layout is not torch.strided:
        return x.shape, x.dtype, x.device, x.layout
    try:
        address = x.data_ptr()
    except RuntimeError:
        # PyTorch's way to say that it wraps another tensor. Asking first would cost every call.
        address = 0
    return x.shape, x.dtype, x.device, torch.strided, x.stride(), address % 16 if address else None


def _opaque_traits(x: Tensor) -> tuple:
    """Return a subclass's traits without its address, which may mean nothing and is given to no kernel."""
    strides = x.stride() if x.layout is torch.strided else ()
    return x.shape, x.dtype, x.device, x.layout, strides


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    a: tuple
    b: tuple
    precision: str | None
    setting: str
    """PyTorch's own precision setting."""
    imitation: toolchain.Imitation | None
    has_opaque_subclass: bool = False
    """Whether an operand is a tensor subclass, whose memory no kernel may read."""
    layer: bool = False
    """Whether the call is a linear layer, a @ b.T + bias."""
    bias: tuple | None = None
    short_of_memory: bool = False
    card: Gpu | None = None
    """The GPU that stands in for the tensors' device in a forecast."""
    mixed: bool = False
    """Whether 16-bit operands count as their float32 values, which the kernels read with no copy."""

    def route(self) -> Route:
        return _find(*self)

    def changed(self, **changes: Any) -> Route:
        """Return the route of this request with some fields changed."""
        return _find(*self._replace(**changes))

    def for_operands(self, a: Tensor, b: Tensor, precision: str) -> Route:
        """Return the route for a product of copies that stands in for this one."""
        return self.changed(
            a=tensor_traits(a), b=tensor_traits(b), precision=precision, layer=False, bias=None
        )


def find_route(
    a: Tensor,
    b: Tensor,
    precision: str | None,
    layer: bool = False,
    bias: Tensor | None = None,
    mixed: bool = False,
) -> Route:
    """Return the route of a @ b, or for a `layer` of a @ b.T + bias.

    Raise if the precision cannot compute it.
    """
    if precision is not None:
        lookup(precision)
    has_opaque_subclass = (
        type(a) not in PLAIN_TENSOR_TYPES
        or type(b) not in PLAIN_TENSOR_TYPES
        or (bias is not None and type(bias) not in PLAIN_TENSOR_TYPES)
    )
    if has_opaque_subclass:
        arguments.check_tensor("x" if layer else "a", a)
        arguments.check_tensor("weight" if layer else "b", b)
        arguments.check_tensor("bias", a if bias is None else bias)
    if (
        regions.in_use
        and precision is None
        and (mixed or a.dtype in ROUTED_DTYPES)
        and a.layout == b.layout == torch.strided
    ):
        precision = regions.precision_in_force()
    device_type = "cuda" if a.is_cuda else a.device.type
    return _find(
        _opaque_traits(a) if has_opaque_subclass else tensor_traits(a),
        _opaque_traits(b) if has_opaque_subclass else tensor_traits(b),
        precision,
        setting_in_force(device_type, precision),
        None if device_type == "cuda" else imitation_for(device_type, precision),
        has_opaque_subclass,
        layer,
        bias if bias is None else (bias.shape, bias.dtype, bias.device, torch.strided),
        False,
        None,
        mixed,
    )


def find_hooked_route(a: tuple, b: tuple, precision: str | None) -> Route:
    """Return the route from the `tensor_traits` of tensors that have reached the drop-in, and so are plain
    memory."""
    device_type = a[2].type
    return _find(
        a, b, precision, setting_in_force(device_type, precision), imitation_for(device_type, precision)
    )


def find_route_on(a: Tensor, b: Tensor, precision: str | None, card: Gpu, mixed: bool = False) -> Route:
    """Return the route that the drop-in would take, were the tensors on that card. It is not to be run."""
    x, y = ((each.shape, each.dtype, torch.device("cuda"), torch.strided, each.stride()) for each in (a, b))
    if must_be_highest(precision):
        precision = "highest"
    return _find(*Request(x, y, precision, setting_in_force("cuda", precision), None, card=card, mixed=mixed))


def gradient_routes(route: Route) -> list[Route]:
    """Return the routes that PyTorch's backward pass of this product of two matrices is likely to take."""
    x, y = _Traits(*route.request.a), _Traits(*route.request.b)
    if route.request.mixed or not len(x.shape) == len(y.shape) == 2:
        return []
    y = y.turned if route.request.layer else y
    grad = x._replace(shape=route.shape, strides=(route.shape[1], 1), misalignment=0)
    # The gradient of a transposed matrix is computed transposed.
    pairs = (
        (second.turned, first.turned) if of.strides[0] == 1 else (first, second)
        for of, first, second in ((x, grad, y.turned), (y, x.turned, grad))
    )
    return [route.request.changed(a=first, b=second, layer=False, bias=None) for first, second in pairs]


@cache_routes
def _find(*fields: Any) -> Route:
    """Check and route the first call with these fields of a `Request`. Later ones hit the cache."""
    request = Request(*fields)
    a, b = _Traits(*request.a), _Traits(*request.b)
    if request.mixed:
        a, b = a._replace(dtype=torch.float32), b._replace(dtype=torch.float32)
    if request.layer:
        arguments.check_linear(a, b, request.bias and _Traits(*request.bias))
        b = b.turned
    arguments.check_alike("a", a, "b", b)
    shape = arguments.result_shape(a.shape, b.shape)
    route = _choose(request, a, b)
    route.shape, route.request = shape, request
    route.in_memory = not request.has_opaque_subclass and None not in (a.misalignment, b.misalignment)
    route.may_mirror = a.dtype is torch.float32 and not request.mixed and can_mirror(route)
    return route


def _choose(request: Request, a: _Traits, b: _Traits) -> Route:
    """Describe checked operands as a problem, and route it. All but dense tensors go to PyTorch."""
    name, setting = request.precision, request.setting
    precision = level_of(setting) if name is None else lookup(name)
    kind = a.layout if a.layout is not torch.strided else a.dtype if b.layout is torch.strided else b.layout
    if kind not in ROUTED_DTYPES and isinstance(precision, Scheme):
        raise arguments.not_dense_float32(name, kind)
    if kind not in ROUTED_DTYPES or a.device.type == "meta":
        why = f"only dense float32 and complex64 are routed, and this is {kind}"
        return Route(
            precision,
            Machine(str(a.device), gpu=None),
            "torch",
            "meta tensors hold no data" if kind in ROUTED_DTYPES else why,
        )

    if complex := kind is torch.complex64:
        problem = real_problem(a.shape, b.shape)
    else:
        first = Strided(a.shape, a.strides, not a.misalignment)
        problem = describe(first, Strided(b.shape, b.strides, not b.misalignment))
    if request.mixed:
        problem = problem.with_elements(*(TRITON_TYPES[_Traits(*x).dtype] for x in (request.a, request.b)))
    machine = find_machine(request, a.device, request.has_opaque_subclass)
    return route_problem(problem, precision, machine, setting, will_do(name, setting), complex)
