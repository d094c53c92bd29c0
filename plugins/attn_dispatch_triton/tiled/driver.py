"""Launches the shared kernels for whichever op describes its passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_dispatch.plugin import Problem, Result, Upstream
from attn_dispatch_triton.launch import VECTOR_BYTES, Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision
from attn_dispatch_triton.tiled.backward import tiled_backward_keys, tiled_backward_queries
from attn_dispatch_triton.tiled.forward import tiled_forward
from attn_dispatch_triton.tiled.partials import MOST_PARTS, merge_outputs, sum_gradients
from attn_dispatch_triton.tiled.schedule import Schedule, hidden, program_layout, reciprocal_of
from attn_dispatch_triton.tiled.tiling import Stage, Tiling, padded_head_size

# A smaller scale may round to zero in fp32.
TINY = 1e-30

Tables = tuple[Tensor | None, Tensor | None]


class TokenView(NamedTuple):
    """The token axis seen as several axes, for a tensor descriptor that `Visit.corner` indexes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in tokens
    box: tuple[int, ...]
    first: int = 0  # the token at its origin


class Pass(NamedTuple):
    """An op's description of one launch."""

    schedule: Schedule
    tiling: Tiling
    tiles: int  # programs for each batch entry and head
    geometry: tuple[int, ...]
    view: TokenView | None = None
    shared_rows: int = 0  # this many leading tokens are each computed in `parts` parts
    parts: int = 0


Describe = Callable[[Problem, Stage], Pass]


def described(problem: Problem, describe: Describe, stage: Stage) -> Pass:
    key = describe, stage
    if key not in problem.memo:
        problem.memo[key] = describe(problem, stage)
    work: Pass = problem.memo[key]
    return work


def unit_strides(tensor: Tensor) -> tuple[int, ...]:
    """The batch, head and token strides of an `aligned` tensor, in units of its row alignment."""
    unit = row_alignment(tensor.shape[3], tensor.dtype)
    axes = zip(tensor.shape[:3], tensor.stride()[:3], strict=True)
    return tuple(0 if size == 1 else stride // unit for size, stride in axes)


def layout_arguments(problem: Problem, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """What a kernel needs to address `tensors`."""
    return {
        "strides": tuple(hidden(unit_strides(tensor)) for tensor in tensors),
        "PADDED": padded_head_size(problem.head_size),
        "ALIGN": row_alignment(problem.head_size, problem.dtype),
    }


def width(problem: Problem) -> int:
    """The head size in units of the row alignment."""
    return problem.head_size // row_alignment(problem.head_size, problem.dtype)


def _descriptor_layout(tensor: Tensor, view: TokenView) -> tuple[list[int], ...] | None:
    """Shape, strides and box for a descriptor of `tensor`, if the copy engine can address it.

    Descriptors have five axes at most, so one axis with a stride of 16 bytes stands for both the
    batch and the head.
    """
    batch, heads, _, head_size = tensor.shape
    unit = row_alignment(head_size, tensor.dtype)
    batch_stride, head_stride, token_stride = unit_strides(tensor)
    offsets = (batch - 1) * batch_stride + (heads - 1) * head_stride + 1
    strides = [unit, *(stride * token_stride * unit for stride in view.strides), 1]
    if unit * tensor.itemsize != VECTOR_BYTES or offsets >= 2**31:
        return None
    if token_stride == 0 or max(strides) * tensor.itemsize >= 2**40:
        return None
    return [offsets, *view.shape, head_size], strides, [1, *view.box, padded_head_size(head_size)]


class _Prepared(NamedTuple):
    launch: Launch
    layouts: list[tuple[list[int], ...]]  # for the two visited tensors, or empty
    first: int  # the token at their origin

    def descriptors(self, *visited: Tensor) -> list[Any]:
        if not self.layouts:
            return [None, None]
        if self.first:
            visited = tuple(tensor[:, :, self.first :] for tensor in visited)
        pairs = zip(visited, self.layouts, strict=True)
        return [TensorDescriptor(tensor, *layout) for tensor, layout in pairs]


def _prepare(
    problem: Problem,
    kernel: Any,
    work: Pass,
    strided: Sequence[Tensor],
    visited: Sequence[Tensor],
    *flags: bool,
    **constants: bool,
) -> _Prepared:
    """The cached launch of a main loop. `flags` are run-time values that follow its sizes."""
    precision = dot_precision(problem)
    key = (
        kernel.__name__,
        work.geometry,
        precision,
        *flags,
        *[tensor.stride() for tensor in strided],
    )
    if key not in problem.memo:
        batch, heads, queries, _ = problem.args.q.shape
        kv_heads = problem.args.k.shape[1]
        partial_rows = work.parts * work.shared_rows
        group, owners = heads // kv_heads, kv_heads if work.schedule.transposed else heads
        sizes = (heads, group, reciprocal_of(group), queries, width(problem), partial_rows)
        launch = Launch(
            kernel,
            (batch * owners * work.tiles,),
            **layout_arguments(problem, strided),
            programs=program_layout(work.tiles, owners),
            sizes=hidden((*sizes, *flags)),
            geometry=hidden(work.geometry),
            scale=problem.args.scale,
            S=work.schedule,
            PRECISION=precision,
            **constants,
            **work.tiling.options,
        )
        layouts = [
            found for t in visited if work.view and (found := _descriptor_layout(t, work.view))
        ]
        first = work.view.first if work.view else 0
        problem.memo[key] = _Prepared(
            launch, layouts if len(layouts) == len(visited) else [], first
        )
    prepared: _Prepared = problem.memo[key]
    return prepared


def _partials(like: Tensor, work: Pass, *shape: int) -> Tensor:
    """A workspace for each head of `like`, with one entry of `shape` for each partial row."""
    size = (*like.shape[:2], work.parts * work.shared_rows, *shape)
    return like.new_empty(size, dtype=torch.float32)


def _combine(problem: Problem, kernel: Any, work: Pass, results: Sequence[Tensor]) -> Launch:
    if kernel.__name__ not in problem.memo:
        batch, heads, queries, _ = problem.args.q.shape
        sizes = (heads, problem.args.k.shape[1], queries, width(problem))
        problem.memo[kernel.__name__] = Launch(
            kernel,
            (batch * heads * work.shared_rows,),
            **layout_arguments(problem, results),
            sizes=hidden((*sizes, work.shared_rows, work.parts)),
            PARTS=MOST_PARTS,
        )
    launch: Launch = problem.memo[kernel.__name__]
    return launch


def run_forward(
    problem: Problem, args: Any, result: Result, describe: Describe, tables: Tables
) -> None:
    work = described(problem, describe, Stage.FORWARD)
    q, k, v = aligned(args.q), aligned(args.k), aligned(args.v)
    out, lse = result.out, result.lse
    # An unused pointer still has its type, so that one compiled kernel serves with and without.
    partials = lse, lse
    if work.parts:
        partials = _partials(q, work, problem.head_size), _partials(q, work)
    main = _prepare(
        problem, tiled_forward, work, (q, k, v, out), (k, v), POSITIVE=args.scale > TINY
    )
    main.launch(q, k, v, out, lse, *partials, *tables, *main.descriptors(k, v))
    if work.parts:
        _combine(problem, merge_outputs, work, (out,))(*partials, out, lse)


def run_backward(
    problem: Problem,
    args: Any,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
    describe: Describe,
    tables: Callable[[Stage], Tables],
) -> tuple[Tensor, ...]:
    """Write dq, dk and dv. Returns q, k, v, the output's gradient and the queries' statistics."""
    inputs = q, k, v, grad_out = [
        aligned(t) for t in (args.q, args.k, args.v, upstream.out_by_row())
    ]
    grad_q, grad_k, grad_v = grads["q"], grads["k"], grads["v"]
    lse = result.lse
    grad_lse = lse if upstream.lse is None else upstream.lse
    statistics = lse.new_empty((*lse.shape[:2], 1 + lse.shape[2], 2))

    work = described(problem, describe, Stage.QUERIES)
    q_partials = kv_partials = statistics
    if work.parts:
        q_partials = _partials(q, work, problem.head_size)
        kv_partials = _partials(k, work, 2, problem.head_size)
    strided = (*inputs, aligned(result.out), grad_q)
    main = _prepare(
        problem, tiled_backward_queries, work, strided, (k, v), upstream.lse is not None
    )
    main.launch(
        *strided,
        lse,
        grad_lse,
        statistics,
        q_partials,
        *tables(Stage.QUERIES),
        *main.descriptors(k, v),
    )

    work = described(problem, describe, Stage.KEYS)
    strided = (*inputs, grad_k, grad_v)
    main = _prepare(problem, tiled_backward_keys, work, strided, (q, grad_out))
    main.launch(
        *strided, statistics, kv_partials, *tables(Stage.KEYS), *main.descriptors(q, grad_out)
    )
    if work.parts:
        results = grad_q, grad_k, grad_v
        _combine(problem, sum_gradients, work, results)(q_partials, kv_partials, *results)
    return (*inputs, statistics)
