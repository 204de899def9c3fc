"""Every private name of PyTorch's that dotwise uses, so that a new release of it is checked in one place.

Many stand in for a public function that would take longer than a small product does.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

from dotwise.runtime.imports import after_import

_Function = TypeVar("_Function", bound=Callable)

# Settings.

fp32_precision: Callable[[str, str], str] | None = getattr(torch._C, "_get_fp32_precision_getter", None)
"""`torch.backends.<backend>.<operation>.fp32_precision`. None before PyTorch 2.9."""

any_autocast = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction

# `at::NoTF32Guard::should_disable_tf32()` has no binding for Python.
_guard = getattr(ctypes.PyDLL(torch._C.__file__), "_ZN2at11NoTF32Guard19should_disable_tf32Ev", None)
SEES_TF32_SUSPENDED = _guard is not None
if _guard is not None:
    _guard.restype = ctypes.c_bool

tf32_is_suspended: Callable[[], bool] = _guard or bool
"""Whether this thread is inside an operator, such as `matrix_power`, in which PyTorch switches TF32 off."""

# Devices and memory. A build for the CPU lacks those that need CUDA.

exchange_device = torch.cuda._exchange_device
restore_device = torch.cuda._maybe_exchange_device
when_cuda_starts = torch.cuda._lazy_call
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
raw_allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
raw_free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


def allocator(device: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Inductor's way to a new tensor on the current GPU, or for -1 on the CPU."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{'cuda' if device >= 0 else 'cpu'}")


def cuda_has_started() -> bool:
    """PyTorch calls back from inside its start-up, where it counts as started for that thread alone."""
    return torch.cuda.is_initialized() or getattr(torch.cuda._tls, "is_initializing", False)


# Tensors.

TRACED = (FakeTensor, FunctionalTensor)
"""The subclasses that stand for tensors while a graph is traced."""


has_names: Callable[[Tensor], bool] = getattr(Tensor, "has_names", lambda x: False)


def wraps_tensors(kind: type[Tensor]) -> bool:
    """Whether that subclass carries out operators itself, as DTensor does, and is not one of `TRACED`."""
    return kind not in TRACED and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(x: Tensor) -> bool:
    """False for a tensor that looks plain but wraps another, and for autograd's zeros, which lie nowhere."""
    return torch._C._has_storage(x) and x.data_ptr() != 0


def is_batched(x: Tensor) -> bool:
    """Whether it is one of the gradients of `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def is_view(x: Tensor) -> bool:
    return x._base is not None


def begin_alike(x: Tensor, y: Tensor) -> bool:
    """Whether their first elements are one and the same. Unlike an address, that holds on "meta" too."""
    return x.untyped_storage() is y.untyped_storage() and bool(x.storage_offset() == y.storage_offset())


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A new result in another shape. Autograd forbids some in-place changes to an ordinary view."""
    return torch.ops.aten._unsafe_view(x, shape)


# The dispatcher and autograd.

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
jit_is_tracing = torch._C._get_tracing_state
transforms_are_active = torch._C._are_functorch_transforms_active


def has_kernel(namespace: str, name: str, key: str) -> bool:
    """Whether this PyTorch has that operator, such as aten's "mm.out", with a kernel for the key."""
    packet, _, overload = name.partition(".")
    return hasattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default") and (
        torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"{namespace}::{name}", key)
    )


def aten_name(operator: Any) -> str:
    """Such as "mm.out", or with a namespace in front if that is not aten."""
    return operator.name().removeprefix("aten::")


def is_composite(operator: Any) -> bool:
    """Whether it is only ever made of other operators."""
    keys = torch._C.DispatchKey
    return operator.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not any(
        map(operator.has_kernel_for_dispatch_key, (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd))
    )


def steps_of(operator: Any) -> Callable[..., Any]:
    """The composite kernel that an eager call takes. `decompose` prefers any that a compiler has added."""
    return partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def forget_dispatch(operator: Any) -> None:
    """A compiler remembers which kernel serves each key, and misses one that is registered later."""
    operator._dispatch_cache.clear()


def attention_flags() -> tuple[bool, bool, bool]:
    """Whether `sdpa_kernel` allows the unfused path, the flash kernel and the efficient one."""
    flags = torch._C
    return (
        flags._get_math_sdp_enabled(),
        flags._get_flash_sdp_enabled(),
        flags._get_mem_efficient_sdp_enabled(),
    )


def attention_is_fused(*arguments: Any) -> bool:
    """Whether PyTorch has a kernel for these arguments of `scaled_dot_product_attention`."""
    choice = torch._fused_sdp_choice(*arguments[:6], scale=arguments[6], enable_gqa=arguments[7])
    return choice != torch._C._SDPBackend.MATH.value


cudnn_is_enabled = torch._C._get_cudnn_enabled


def convolution_backend(input: Tensor, weight: Tensor, *rest: Any) -> tuple[str, torch.memory_format]:
    """For the arguments of `convolution`: the name of PyTorch's kernel, and the format of its results.

    Raises what PyTorch's own checks do.
    """
    backend = torch._C._select_conv_backend(input, weight, *rest)
    if input.ndim == 3:
        input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
    return backend.name, torch._C._conv_determine_backend_memory_format(input, weight, backend)


def cudnn_formats(
    input: Tensor, weight: Tensor, grad: Tensor | None, transposed: bool
) -> tuple[torch.memory_format, torch.memory_format]:
    """For two or three dimensions: those of the output or the input's gradient, and of the weight's gradient.

    PyTorch asks the two operands of each pass. So they differ where one fits both formats, as one pixel does.
    """

    def joint(*formats: torch.memory_format) -> torch.memory_format:
        return max(formats, key=lambda each: each != torch.contiguous_format)

    def once_contiguous(x: Tensor, format: torch.memory_format) -> torch.memory_format:
        return suggest_memory_format(x) if x.is_contiguous(memory_format=format) else format

    of_weight = suggest_memory_format(weight)
    format = joint(suggest_memory_format(input), of_weight)
    if grad is None:
        return format, format
    of_input = once_contiguous(input, format)
    of_grad = once_contiguous(grad, of_input) if transposed else of_input
    return joint(of_grad, of_weight), joint(of_input, of_grad)


def convolve(*arguments: Any, tf32: bool | None = None) -> Tensor:
    """The kernel of `torch.convolution`. `tf32` stands for cuDNN's flag in this call alone."""
    flags = torch._C
    if tf32 is None:
        assert fp32_precision is not None
        tf32 = fp32_precision("cuda", "conv") == "tf32"
    deterministic = flags._get_cudnn_deterministic() or flags._get_deterministic_algorithms()
    settings = flags._get_cudnn_benchmark(), deterministic, cudnn_is_enabled(), tf32
    return torch._convolution(*arguments, *settings)  # type: ignore[call-overload]


check_linalg_errors = torch.ops.aten._linalg_check_errors.default
"""Raises PyTorch's error for an `info` that is not zero."""

LINALG_LIBRARY = Path(torch.__file__).with_name("lib") / "libtorch_cuda_linalg.so"
"""Through it, the very cuSOLVER that PyTorch uses is found. Only builds for CUDA on Linux have it."""


def run_kernel(operator: Any, device: torch.device, *arguments: Any, **options: Any) -> Any:
    """That device's own, past any dispatch mode, which still sees the calls that the kernel makes."""
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(torch.DispatchKeySet(key), *arguments, **options)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """What an operator's kernel for the Autograd key calls to get the result."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a kernel, which runs below it."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def apply_at_this_level(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply` for such a kernel, which torch.func calls once for each of its levels."""
    with enable_single_level_autograd_function():
        return _of_one_level(function).apply(*arguments)


@cache
def _of_one_level(function: type[torch.autograd.Function]) -> Any:
    methods = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)


def forward_mode_is_on() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a mode, a transform or the JIT's tracer would have to see each operator."""
    return bool(count_dispatch_modes() or transforms_are_active() or forward_mode_is_on() or jit_is_tracing())


@contextmanager
def primals(*duals: Tensor) -> Iterator[list[Tensor]]:
    """For a `jvp` method. PyTorch calls that with forward mode off, which would lose outer tangents."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(each, level=0).primal for each in duals]


def count_flops_by(operator: Any, formula: Callable[..., int]) -> None:
    """Tell each `FlopCounterMode` that is active. It has copied PyTorch's formulas when it was made."""
    if counters := sys.modules.get("torch.utils.flop_counter"):
        for mode in dispatch_modes():
            if isinstance(counter := getattr(mode, "counter", mode), counters.FlopCounterMode):
                counter.flop_registry.setdefault(operator.overloadpacket, formula)


# Autograd's nodes, and modules.

running_node = torch._C._current_autograd_node
"""The node whose backward pass this thread is in, or None."""
next_node_number = torch._C._autograd._get_sequence_nr
"""Each thread numbers the nodes that it makes, in order."""
leaves = _pytree.tree_leaves

CALLS_A_MODULE = torch.nn.Module._call_impl.__code__
STARTS_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def number_of(node: Any) -> int:
    return node._sequence_nr()


def nodes_behind(x: Tensor) -> Iterator[Any]:
    """Its `grad_fn`, and under torch.func those of the tensors that it wraps."""
    yield x.grad_fn
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        yield from nodes_behind(torch._C._functorch.get_unwrapped(x))


def add_hooks(module: torch.nn.Module, before: Callable, after: Callable) -> Callable[[], None]:
    """Innermost, and `after` also on an error. Returns what removes them.

    The public functions number all hooks apart, and so would have like blocks compiled once for each.
    """
    tables = module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called
    key = min([0, *module._forward_pre_hooks]) - 1
    tables[0][key], tables[1][key], tables[2][key] = before, after, True
    tables[1].move_to_end(key, last=False)  # type: ignore[attr-defined]

    def remove() -> None:
        for table in tables:
            del table[key]

    return remove


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The user's own model, inside what DDP and torch.compile put around it."""
    parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    inner = dict(module.named_children()).get("module" if isinstance(module, parallel) else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, Tensor | None, bool]]:
    """Its own parameters and buffers by name, and whether `state_dict` leaves each out."""
    for name, x in (module._parameters | module._buffers).items():
        yield name, x, name in module._non_persistent_buffers_set


def pre_hooks(module: torch.nn.Module) -> Iterator[Callable]:
    yield from module._forward_pre_hooks.values()


def wrap_recomputations(wrap: Callable[[Callable], Callable]) -> None:
    """As each checkpoint with `use_reentrant=False` begins, put `wrap(f)` for the `f` that runs it again."""
    from torch.utils.checkpoint import _CheckpointFrame

    start = _CheckpointFrame.__init__

    def start_wrapped(frame: Any, function: Callable, *rest: Any, **options: Any) -> None:
        start(frame, wrap(function), *rest, **options)

    never_compile_alone(start_wrapped)
    _CheckpointFrame.__init__ = start_wrapped  # type: ignore[method-assign, assignment]


def wrap_reentrant_checkpoints(wrap: Callable[[Callable], Callable]) -> None:
    """The same for those with `use_reentrant=True`, where `wrap(f)` makes the first run too."""
    from torch.utils.checkpoint import CheckpointFunction

    forward = CheckpointFunction.forward

    def forward_wrapped(ctx: Any, function: Callable, *rest: Any) -> Any:
        return forward(ctx, wrap(function), *rest)

    never_compile_alone(forward_wrapped)
    CheckpointFunction.forward = staticmethod(forward_wrapped)  # type: ignore[method-assign]


# torch.compile.


def read_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_alone(function: Callable) -> None:
    """Around a graph break, torch.compile would compile any Python function that it meets."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


@cache
def recompile_for_new_hooks() -> None:
    """By default, code that was compiled for a module with no hooks is reused for one that has some."""
    from torch import _dynamo

    # An assignment to the setting would hold for this thread alone.
    _dynamo.config._config["skip_nnmodule_hook_guards"].default = False  # type: ignore[attr-defined]
    _dynamo.reset_code_caches()


def tag_tuned_timings(tag: Callable[[], str]) -> None:
    """Add it to the key under which `max-autotune` stores and finds the times of its choices."""

    def wrap(module: Any) -> None:
        lookup = module.PersistentCache.lookup

        def lookup_tagged(store: Any, choices: Any, op: str, *rest: Any, **options: Any) -> Any:
            return lookup(store, choices, op + tag(), *rest, **options)

        module.PersistentCache.lookup = lookup_tagged

    after_import("torch._inductor.codecache", wrap)


def filter_tuned_choices(keep: Callable[[list[Any]], list[Any]]) -> None:
    """Show it Inductor's kernels for each call, before any of them is compiled."""
    after_import("torch._inductor.select_algorithm", lambda module: module.add_preprocessing_fn(keep))


def operator_of_choice(choice: Any) -> str:
    """Aten's name, if it calls one of PyTorch's operators."""
    from torch._inductor.select_algorithm import ExternKernelCaller

    return choice.name if isinstance(choice, ExternKernelCaller) else ""


def arguments_of_choice(choice: Any) -> tuple[tuple, dict[str, Any]]:
    """As that operator's kernel would get them, in the sizes that are being compiled, with no values."""
    from torch._inductor.autotune_process import TensorMeta

    described: Any = TensorMeta.from_irnodes(choice.input_nodes)
    tensors = [torch.empty_strided(x.sizes, x.strides, dtype=x.dtype, device=x.device) for x in described]
    options, rest = dict(choice.kwargs), getattr(torch.ops.aten, choice.name).default._schema.arguments
    return (*tensors, *(options.pop(x.name) for x in rest[len(tensors) :] if not x.kwarg_only)), options


def running_the_graph(frame: FrameType) -> FrameType:
    """From the frame that calls one node of a graph, that which lasts for the whole graph."""
    while frame.f_back and frame.f_back.f_globals.get("__name__") == "torch.fx.interpreter":
        frame = frame.f_back
    return frame


def is_compiling() -> bool:
    """Whether any pass of torch.compile or torch.export is running in this thread."""
    return torch._guards.TracingContext.try_get() is not None


def surely(condition: Any) -> bool:
    """Whether it holds for whatever symbolic sizes may stand for. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def recording_graph() -> bool:
    """Whether operators are being written into a graph, as by AOTAutograd."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def computing_shapes() -> bool:
    """Whether tensors are fake, as they are in every pass of a compiler."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
