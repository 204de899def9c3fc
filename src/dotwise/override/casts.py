"""The casts that an assignment needs under autocast and in a 16-bit model, as two `__torch_function__` modes.

They lie above autograd, so each gradient is computed in float32 and rounded once to its tensor's dtype.
`torch.compile` traces them, and so knows every dtype.

A dtype is called narrow if it has 16 bits. A watcher, such as the report, is shown each call that the drop-in
sees. `regions` tracks the running modules to which `assign` has given a precision. `torch.compile` takes the
result of a `read_while_tracing` function as a constant. `UP_TO_FLOAT32` holds float32 and the 16-bit dtypes.
"""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from dotwise.ops.registry import OPERATORS
from dotwise.override import hooks
from dotwise.runtime import regions
from dotwise.runtime.compat import dynamo, flags, function_modes, nodes, tracers
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS, UP_TO_FLOAT32

AUTOCAST_DEVICES = ("cuda", "cpu", "xpu")

ATTENTION = "scaled_dot_product_attention"
PRODUCTS = frozenset(
    f"""linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner addmm addmv addbmm baddbmm
    einsum tensordot chain_matmul linalg_matmul linalg_multi_dot linalg_vecdot _grouped_mm
    cdist matrix_power linalg_matrix_power linear_cross_entropy
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    {ATTENTION} multi_head_attention_forward flex_attention
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()
)
IN_PLACE = frozenset(("addmm_", "addmv_", "addbmm_", "baddbmm_"))
QUANTISED = frozenset(("_scaled_mm", "_scaled_grouped_mm", "_weight_int4pack_mm", "_weight_int8pack_mm"))
LAYERS = frozenset(("layer_norm", "group_norm", "prelu"))
"""The layers that refuse a float32 input with 16-bit weights."""
STATEFUL = frozenset(("batch_norm", "instance_norm"))
"""The norms that refuse a float32 input with 16-bit statistics, which they update in place."""
_INDEXED = "index_add index_copy index_put scatter scatter_add scatter_reduce masked_scatter"
WRITES = frozenset(name + end for name in (*_INDEXED.split(), "lerp") for end in ("", "_")) | {"__setitem__"}
"""The operations whose source must have their destination's dtype."""
WITH_BODIES = frozenset(("tag_activation_checkpoint", "cond", "while_loop", "scan", "map_impl"))
_LEAVE_OUT = "leave its module out of the assignment"
_SEQUENCES = (list, tuple)
_MATCHED = PRODUCTS | IN_PLACE | LAYERS | STATEFUL | WRITES
_WITHOUT_CASTS = {name: run for each in OPERATORS for name, run in each.without_casts.items()}
"""These replace PyTorch's products by name. Each gives a float32 result from 16-bit operands, or None."""


class Casting(TorchFunctionMode):
    """The base of the modes that cast a call's tensors while a module runs."""

    def __init__(self) -> None:
        super().__init__()
        self.caller: FrameType | None = None
        """The frame that called the module. The mode ends with it, since no hook runs after Ctrl-C."""
        self.inside_custom = False
        """Whether the mode has cast inside an `autograd.Function`, whose backward pass then needs it too."""

    def has_ended(self) -> bool:
        return not (is_dynamo_compiling() or self.caller is None or regions.is_running(self.caller))

    def in_bodies(self, arguments: tuple) -> tuple:
        """Return the arguments of an operator that holds a graph, with this mode inside its functions.

        A mode is suspended while it serves a call, and for such an operator that is while they are traced.
        """

        def wrap(body: Callable) -> Callable:
            def within(*given: Any, **options: Any) -> Any:
                function_modes.push_while_tracing(mode := type(self)())
                result = body(*given, **options)
                function_modes.pop_while_tracing(mode)
                return result

            return within

        return tuple([wrap(x) if callable(x) else x for x in arguments])

    def cast(self, arguments: tuple, options: dict[str, Any], dtype: torch.dtype) -> tuple[tuple, dict]:
        """Return a call's arguments with their float tensors in that dtype."""
        if not is_dynamo_compiling():
            self.inside_custom |= nodes.inside_custom_forward()
        named = options and {name: _cast(x, dtype) for name, x in options.items()}
        return tuple([_cast(x, dtype) for x in arguments]), named


class Widening(Casting):
    """Inside an assigned module, products take float32 operands and leave autocast."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        name, options = _name_of(function), options or {}
        if name == "__get__" or self.has_ended():
            return function(*arguments, **options)
        if name in WITH_BODIES and is_dynamo_compiling():
            return function(*self.in_bodies(arguments), **options)
        _check_can_widen(name, arguments, options)
        if (
            not (is_dynamo_compiling() or options)
            and (result := self._run_without_casts(name, arguments)) is not None
        ):
            return result
        multiplies = name in PRODUCTS or name in IN_PLACE
        dtypes = [] if multiplies else _dtypes_of(arguments, options)
        if multiplies or (name in LAYERS and dtypes[:1] == [torch.float32]):
            options = options and {key: x for key, x in options.items() if key != "out_dtype"}
            arguments, options = self.cast(arguments, options, torch.float32)
        elif any(each in FLOATS_OF_16_BITS for each in dtypes):
            # Autocast stays on, since it can only raise these to float32.
            if dtype := _common_dtype(name, dtypes):
                arguments, options = self.cast(arguments, options, dtype)
            return function(*arguments, **options)
        if not flags.any_autocast():
            return function(*arguments, **options)
        return _without_autocast(function, multiplies, arguments, options)

    def _run_without_casts(self, name: str, arguments: tuple) -> Tensor | None:
        """Return a product's result if our kernels can read its 16-bit operands as they are, or else None."""
        # A watcher or a dispatch mode sees only PyTorch's operators.
        if name not in _WITHOUT_CASTS or hooks.state.watcher or tracers.count_dispatch_modes():
            return None
        self.inside_custom |= nodes.inside_custom_forward()
        precision = regions.precision_in_force()
        return _WITHOUT_CASTS[name](precision, *arguments) if precision else None


class Matching(Casting):
    """Around assigned modules, a float32 result is rounded where a 16-bit operation would refuse it."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        name, options = _name_of(function), options or {}
        if name in WITH_BODIES and is_dynamo_compiling():
            arguments = self.in_bodies(arguments)
        elif name in _MATCHED and not _has_out_dtype(arguments, options):
            dtype = _common_dtype(name, _dtypes_of(arguments, options))
            if dtype and not self.has_ended() and (name in WRITES or not flags.any_autocast()):
                arguments, options = self.cast(arguments, options, dtype)
        return function(*arguments, **options)


def _name_of(function: Any) -> str:
    """Return a function's name, without the overload that an operator of `torch.ops` has."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def _tensors_in(values: Iterable) -> list[Tensor]:
    """Return the tensors among these values, and inside the lists and tuples among them."""
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, _SEQUENCES):
            found += _tensors_in(each)
    return found


def _operands_of(arguments: tuple, options: dict[str, Any]) -> list[Tensor]:
    return _tensors_in((*arguments, *options.values()) if options else arguments)


def _dtypes_of(arguments: tuple, options: dict[str, Any]) -> list[torch.dtype]:
    """Return the dtypes of a call's float tensors. PyTorch takes a single number in any dtype."""
    return [x.dtype for x in _operands_of(arguments, options) if x.is_floating_point() and x.ndim]


def _has_out_dtype(arguments: tuple, options: dict[str, Any]) -> bool:
    return any(isinstance(x, torch.dtype) for x in (*arguments, *options.values()))


def _cast(given: Any, dtype: torch.dtype) -> Any:
    """Cast a tensor of float32 or 16 bits, or those in a sequence, and return anything else as it is."""
    if isinstance(given, Tensor):
        return given.to(dtype) if given.dtype != dtype and given.dtype in UP_TO_FLOAT32 else given
    if isinstance(given, _SEQUENCES) and _tensors_in(given):
        return type(given)([_cast(x, dtype) for x in given])
    return given


def _common_dtype(name: str, dtypes: list[torch.dtype]) -> torch.dtype | None:
    """Return the dtype that a call must be cast to, or None if PyTorch takes it as it is."""
    narrow = [each for each in dtypes if each in FLOATS_OF_16_BITS]
    if name not in _MATCHED or not narrow or torch.float32 not in dtypes:
        return None
    if name in WRITES or name in IN_PLACE:
        return dtypes[0]
    if name in LAYERS or name in STATEFUL:
        return narrow[0] if dtypes[0] == torch.float32 else None
    is_attention = name in (ATTENTION, "multi_head_attention_forward", "flex_attention")
    if is_attention and torch.float32 not in dtypes[:3]:
        # Attention takes a float32 mask with any queries.
        return None
    # These two promote some mixed calls themselves, and rounding would change their results.
    return torch.float32 if name in ("einsum", "flex_attention") else narrow[0]


def check_traced(function: Any, arguments: tuple) -> None:
    """Raise for the products of an assigned module that `torch.compile` hides from `__torch_function__`."""
    _check_not_quantised(name := _name_of(function))
    if name == "_grouped_mm" and arguments[0].dtype in FLOATS_OF_16_BITS:
        raise TypeError(f"PyTorch cannot compile {name} in float32, as dotwise.assign needs; {_LEAVE_OUT}")


def _check_not_quantised(name: str) -> None:
    if name in QUANTISED:
        raise TypeError(f"dotwise.assign cannot give {name} a precision, since it is quantised; {_LEAVE_OUT}")


def _check_can_widen(name: str, arguments: tuple, options: dict[str, Any]) -> None:
    """Raise for a product that cannot give a float32 result."""
    _check_not_quantised(name)
    written = arguments[0] if name in IN_PLACE else options.get("out") if name in PRODUCTS else None
    if isinstance(written, Tensor) and written.dtype in FLOATS_OF_16_BITS:
        raise TypeError(
            f"dotwise.assign cannot give {name} a float32 result, since it writes into a tensor of "
            f"{written.dtype}; {_LEAVE_OUT}"
        )


def _without_autocast(function: Any, multiplies: bool, arguments: tuple, options: dict[str, Any]) -> Any:
    """Call a function with autocast off. If it `multiplies`, its backward pass is kept from autocast too."""
    if is_dynamo_compiling():
        return _traced_without_autocast(function, multiplies, arguments, options)
    # A product in place replaces its first operand's node, so the operands' nodes are read beforehand.
    behind = _nodes_behind(_operands_of(arguments, options)) if multiplies else []
    with flags.without_autocast():
        result = function(*arguments, **options)
    if multiplies:
        _keep_nodes_from_autocast(_nodes_behind(_tensors_in([result])), behind)
    return result


def _traced_without_autocast(
    function: Any, multiplies: bool, arguments: tuple, options: dict[str, Any]
) -> Any:
    """Call a function with autocast off while `torch.compile` traces it."""
    operands = _operands_of(arguments, options)
    if not operands or operands[0].device.type not in AUTOCAST_DEVICES:
        return function(*arguments, **options)
    with torch.autocast(operands[0].device.type, enabled=False):
        result = function(*arguments, **options)
    if multiplies:
        _allow_in_graph()
        _keep_backward_from_autocast(_tensors_in([result]), operands)
    return result


@dynamo.read_while_tracing
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_keep_backward_from_autocast)


def _keep_backward_from_autocast(results: list[Tensor], operands: list[Tensor]) -> None:
    _keep_nodes_from_autocast(_nodes_behind(results), _nodes_behind(operands))


def _nodes_behind(tensors: list[Tensor]) -> list[Any]:
    return [node for x in tensors for node in nodes.nodes_behind(x)]


def _keep_nodes_from_autocast(waiting: list[Any], behind: list[Any]) -> None:
    """Switch autocast off for a product's nodes. A backward pass that is compiled would run under it."""
    seen = {None, *behind}
    while waiting:
        if (node := waiting.pop()) not in seen and node.next_functions:
            seen.add(node)
            node.register_prehook(_switch_autocast_off)
            waiting += [each for each, _ in node.next_functions]


def _switch_autocast_off(_: Any) -> None:
    # Autograd puts the thread's state back after each node.
    for device_type in AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device_type, False)


dynamo.never_compile_alone(Widening.__torch_function__)
dynamo.never_compile_alone(Matching.__torch_function__)
