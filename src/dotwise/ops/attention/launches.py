"""Turn a plan into launches: what each kernel is told, and which buffers lie between them.

A main kernel holds a tile of one operand, and streams blocks of the other past it. Each warpgroup takes
`GROUP_ROWS` of the tile's rows. A step is one launch of such a kernel, and its role is what it computes.
Before it, each program of the split pass takes a slab of channels.

A launch's `Constant` is compiled in. With `pdl`, programmatic dependent launch lets a kernel start while the
one before it ends. A size may be a recorded formula and not a number, so it is compared by `smaller` and
`larger`. The compiled kernels with the sizes of one shape make a pipeline.

An `Argument` takes a type, a value, and a number that is known to divide it. A `Descriptor` takes the type,
shape, strides and block of a tensor that TMA reads.

Some drivers encode a TMA descriptor wrongly unless it spans `LEAST_DESCRIBED` bytes. `one_step` keeps a
function's branches out of the formulas that are recorded for symbolic sizes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm
from typing import Any, ClassVar

import torch

from dotwise.numerics.attention import dropout_threshold
from dotwise.ops.attention.kernels import portable, redo, verdicts
from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, Order, Strides
from dotwise.ops.attention.kernels.constants import GROUP_ROWS, Channels, Form, Tile, Wanted
from dotwise.ops.attention.kernels.split import dotwise_attention_split
from dotwise.ops.attention.kernels.statistics import QueryStatistics
from dotwise.ops.attention.plan import Plan, Step
from dotwise.ops.attention.problem import VECTOR_BYTES, Layout, Problem, vector_of
from dotwise.runtime.driver import LEAST_DESCRIBED
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.launch import Argument, Constant, Descriptor, Launch, Leaf, pointer_to
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.shapes import contiguous_strides, round_up
from dotwise.runtime.symbolic import larger, one_step, smaller

LONG = 384
"""For heads of more tokens, the split pass takes twice the warps."""
REDO_PROGRAMS = 2
"""How many programs of a recomputing kernel share an SM."""

_OF_KEYS = ("query", "key", "query_grad", "key_grad")
"""The tensors that have the keys' head size."""
_OF_VALUES = ("value", "out", "grad", "value_grad")
_PIECES = ("first_pieces", "second_pieces")


@dataclass(frozen=True)
class Job:
    """One pass of a plan over a problem, with all else that its launches depend on.

    Its pipeline takes the query, key, value, mask and seed, and backward also the output, its log-sum-exp and
    its gradient. Any tensor stands for a mask or a seed that is missing. The numbers are the scale, and the
    factor on the weights that dropout keeps.
    """

    problem: Problem
    layout: Layout
    plan: Plan
    long: tuple[bool, bool] | None = None
    """Whether the split pass counts the keys, and the queries, as long. By default their lengths decide."""
    result_layouts: tuple = ()
    """The shape and strides in which the caller gets each result."""

    varying: ClassVar = ("problem", "layout", "plan", "result_layouts")
    """The fields that may differ between calls which share their compiled kernels."""

    @property
    def backward(self) -> bool:
        return self.plan.backward

    @property
    def lengths(self) -> tuple[bool, bool]:
        return self.long or (self.problem.keys > LONG, self.problem.queries > LONG)

    def launches(self) -> Launches:
        """List the launches in order: the split of the streamed operands, the main kernels, and the guard's
        recomputing."""
        problem, (first, *others) = self.problem, self.plan.steps
        # The split pass reads no mask, so one compiled kernel serves them all.
        layout = self.layout._replace(mask_reading="strided")
        unmasked = replace(self, problem=problem._replace(mask=None), layout=layout)
        steps = [unmasked._split(queries=False), self._main(first)]
        if not self.backward:
            steps.append(self._redo(redo.dotwise_attention_redo_forward))
        else:
            steps += unmasked._split(queries=True), *map(self._main, others)
            steps.append(self._redo(redo.dotwise_attention_redo_queries))
            wanted = Wanted(keys=True, values=True, bias=problem.bias_grad)
            steps.append(self._redo(redo.dotwise_attention_redo_keys, wanted))
        buffers = self._inputs, ("scale", "gain"), self._outputs, self._scratch
        return Launches(tuple(steps), *buffers, self.result_layouts)

    # The kernels.

    def _split(self, queries: bool) -> Launch:
        """Return the launch that splits the keys and values, or the `queries` and the output's gradient."""
        plan, warps = self.plan, 16 if self.lengths[queries] else 8
        programs = self.problem.key_heads * (plan.keys.padded + plan.values.padded) // plan.slab
        pieces = tuple((name, pointer_to(torch.float16)) for name in _PIECES)
        constants = tuple(map(Constant, (self._form, 1024 * warps // plan.slab, plan.slab, queries)))
        return self._launch(plan.name("split"), dotwise_attention_split, programs, pieces, constants, warps)

    def _main(self, step: Step) -> Launch:
        """Return the launch of a step's main kernel, in Gluon if the plan is warp-specialised."""
        problem, plan, tile, name = self.problem, self.plan, step.tile, step.kernel
        title, keys = plan.name(name, tile), step.role != "values"
        wanted = [Wanted(keys, step.role != "keys", keys and problem.bias_grad)] * step.of_keys
        rows = {"forward": problem.pitch, "queries": self._padded_queries, "keys": problem.keys}[name]
        heads, tiles = problem.key_heads if wanted else problem.heads, -(-rows // tile.rows)
        order = Order(*(Argument("i32", each) for each in (heads, tiles, smaller(step.head_group, heads))))
        streams = [(_PIECES[0], self._stream(plan.keys, tile)), (_PIECES[1], self._stream(plan.values, tile))]
        if not plan.warp_specialised:
            fixed = (order, *map(Constant, (self._form, tile.rows, tile.block, *wanted)))
            kernel = getattr(portable, f"dotwise_attention_{name}")
            return self._launch(title, kernel, heads * tiles, tuple(streams), fixed, tile.warps, tile.stages)

        if wanted:
            length = self._scratch["statistics"][0]
            streams.append(("statistics", Descriptor("fp32", (length,), strides=(1,), block=(tile.block,))))
            shape = self._outputs["bias_grad"][0]
            stored = Descriptor("fp32", shape, contiguous_strides(shape), (1, tile.block, GROUP_ROWS))
            streams.append(("bias_grad", stored) if wanted[0].bias else streams[-1])
        # Gluon is experimental, so another version of Triton may lack what these import and call.
        with as_kernel_error(title):
            from dotwise.ops.attention.kernels.hopper import kernels
            from dotwise.split.hopper.rings import block_layout

            described: Any = streams
            streams = [(each, replace(x, layout=block_layout(x.block, x.element))) for each, x in described]
        fixed = (order, *map(Constant, (self._form, tile, *wanted)))
        kernel = getattr(kernels, f"dotwise_attention_{name}_specialised")
        launch = self._launch(title, kernel, heads * tiles, tuple(streams), fixed, 4)
        return replace(launch, programs_per_sm=1, registers=tile.registers if tile.groups > 1 else None)

    def _redo(self, kernel: Any, *wanted: Wanted) -> Launch:
        """Return the launch of a kernel that recomputes flagged heads in float64."""
        problem, rows = self.problem, self.plan.redo_rows
        heads, tokens = (problem.key_heads, problem.keys) if wanted else (problem.heads, problem.queries)
        # A thread's stack is set aside for every thread that the card can hold, so spills cost much memory.
        warps = 8 if max(self.plan.keys.whole, self.plan.values.whole) > 128 else 4
        constants = tuple(map(Constant, (self._form, rows, *wanted)))
        launch = self._launch(
            self.plan.name("redo"), kernel, heads * -(-tokens // rows), (), constants, warps
        )
        return replace(launch, programs_per_sm=REDO_PROGRAMS)

    def _launch(
        self, name: str, kernel: Any, programs: int, buffers: tuple, fixed: tuple, warps: int, stages: int = 1
    ) -> Launch:
        """Return a launch that gets the shared buffers and geometry, and then its own arguments."""
        given = (*self._buffers, *buffers), (self._geometry, *fixed)
        return Launch(name, kernel, programs, *given, warps, stages, pdl=self._form.pdl, group=Buffers)

    # The buffers.

    @property
    def _inputs(self) -> tuple[str, ...]:
        return (
            "query",
            "key",
            "value",
            "mask",
            "seed",
            *(("out", "lse", "grad") if self.backward else ()),
        )

    @cached_property
    def _outputs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        problem = self.problem
        if not self.backward:
            shapes = {"out": self._shape("out"), "lse": (problem.heads, problem.pitch)}
        else:
            shapes = {name: self._shape(name) for name in ("query_grad", "key_grad", "value_grad")}
            shapes["bias_grad"] = (problem.heads, problem.queries, problem.bias_pitch * problem.bias_grad)
        return {name: (shape, torch.float32) for name, shape in shapes.items()}

    @cached_property
    def _scratch(self) -> dict[str, tuple[int, torch.dtype]]:
        """List the scratch buffers.

        The pieces of the queries and the gradient reuse those of keys and values.
        """
        problem, plan = self.problem, self.plan
        statistics = len(QueryStatistics._fields) * problem.heads * self._padded_queries
        return {
            _PIECES[0]: (self._piece_rows(plan.keys) * plan.keys.padded, torch.float16),
            _PIECES[1]: (self._piece_rows(plan.values) * plan.values.padded, torch.float16),
            "key_descales": (problem.key_heads * plan.keys.padded, torch.float32),
            "value_descales": (problem.key_heads * plan.values.padded, torch.float32),
            "codes": (self._padded_keys, torch.int32),
            "verdicts": (1 + verdicts.VERDICT_FIELDS.value * problem.key_heads, torch.int32),
            "statistics": (larger(statistics, LEAST_DESCRIBED // 4) if self.backward else 1, torch.float32),
        }

    @cached_property
    def _buffers(self) -> tuple[tuple[str, Leaf], ...]:
        """The name and type of each field of `Buffers`.

        The statistics stand in for one that this pass lacks.
        """
        kinds = {name: pointer_to(dtype) for name, (_, dtype) in self._scratch.items()}
        kinds |= {name: Argument("*fp32", divisor=4 * self._vector(name)) for name in _OF_KEYS + _OF_VALUES}
        kinds |= {
            "mask": pointer_to(self._mask_type, self._mask_vector > 1),
            "seed": pointer_to(torch.int64, aligned=False),
            "lse": pointer_to(torch.float32, aligned=False),
            "bias_grad": pointer_to(torch.float32),
            "scale": Argument("fp32"),
            "gain": Argument("fp32"),
        }
        known = {*self._inputs, *self._outputs, *self._scratch, "scale", "gain"}
        return tuple((name if name in known else "statistics", kinds[name]) for name in Buffers._fields)

    def _piece_rows(self, channels: Channels) -> int:
        """Return the rows of a buffer of pieces, with spare ones so that its descriptor can be launched
        directly."""
        problem = self.problem
        rows = larger(
            problem.key_heads * self._padded_keys, problem.heads * self._padded_queries * self.backward
        )
        return larger(self.plan.scheme.pieces * rows, -(-LEAST_DESCRIBED // (2 * channels.padded)))

    def _stream(self, channels: Channels, tile: Tile) -> Leaf:
        """Return the type of a buffer of pieces: a TMA descriptor if the plan uses those, or a pointer."""
        if not self.plan.descriptors:
            return pointer_to(torch.float16)
        shape = self._piece_rows(channels), channels.padded
        return Descriptor("fp16", shape, (channels.padded, 1), (tile.block, channels.width))

    def _shape(self, name: str) -> tuple[int, ...]:
        """Return a result's shape, in the order of its memory."""
        (*batch, heads, group), tokens = self.problem.batch, self.problem.queries
        if name in ("key_grad", "value_grad"):
            group, tokens = 1, self.problem.keys
        inner = (tokens, heads, group) if self.layout.tokens_first else (heads, group, tokens)
        return *batch, *inner, self._size(name)

    # What the kernels are told.

    @cached_property
    def _form(self) -> Form:
        return self.plan.form(self.problem, self.layout.mask_reading != "strided")

    @cached_property
    def _geometry(self) -> Geometry:
        """Return the sizes and strides that every kernel of the pass takes."""
        problem = self.problem
        lengths = {
            "padded_queries": self._padded_queries,
            "padded_keys": self._padded_keys,
            "pitch": problem.pitch,
            "bias_pitch": problem.bias_pitch,
        }
        return Geometry(
            batch=tuple(Argument("i32", size) for size in problem.batch),
            heads=Argument("i32", problem.heads),
            queries=Argument("i32", problem.queries),
            keys=Argument("i32", problem.keys, self._mask_vector),
            diagonal=Argument("i32", 0 if problem.causal else problem.keys),
            threshold=Argument("i32", one_step(dropout_threshold)(problem.dropout)),
            mask_step=Argument("i64", self.layout.mask[-1]),
            mask=_strides(self.layout.mask[:-1], self._mask_vector),
            **{name: Argument("i32", length, divisor=16) for name, length in lengths.items()},
            **{name: _strides(self._strides_of(name), self._vector(name)) for name in _OF_KEYS + _OF_VALUES},
        )

    def _strides_of(self, name: str) -> tuple[int, ...]:
        """Return an input's strides as they were given, or those that a result will have."""
        if strides := getattr(self.layout, name, ()):
            return strides
        strides = contiguous_strides(self._shape(name))[:-1]
        return (*strides[:2], *strides[3:], strides[2]) if self.layout.tokens_first else strides

    def _size(self, name: str) -> int:
        return self.problem.key_size if name in _OF_KEYS else self.problem.value_size

    def _vector(self, name: str) -> int:
        return vector_of(self._size(name))

    @property
    def _padded_keys(self) -> int:
        return round_up(self.problem.keys, self.plan.steps[0].tile.block)

    @property
    def _padded_queries(self) -> int:
        return round_up(self.problem.queries, lcm(*(step.tile.block for step in self.plan.steps[1:])))

    @property
    def _mask_type(self) -> torch.dtype:
        return torch.bool if self.problem.mask == "boolean" else torch.float32

    @property
    def _mask_vector(self) -> int:
        return VECTOR_BYTES // self._mask_type.itemsize if self.layout.mask_reading == "vectors" else 1


def _strides(values: tuple[int, ...], divisor: int) -> Strides:
    *batch, token = (Argument("i64", each, divisor) for each in values)
    return Strides(tuple(batch), token)
