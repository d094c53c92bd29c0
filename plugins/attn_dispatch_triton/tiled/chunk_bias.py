"""The table from which sliding_chunk_2d's main loops gather biases.

A head's biases, as fp32 in base-2 units, are `rel_bias` flattened, `global_bias` backwards, and
zeros. Each int64 cell of the table holds one of them and the next; cell -1 holds the first as its
next. Mode "exact" is the same table with -inf outside the window.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import Problem, SlidingChunk2dArgs
from attn_dispatch_triton.launch import Launch
from attn_dispatch_triton.tiled.chunk_window import uses_patches
from attn_dispatch_triton.tiled.schedule import hidden, revealed
from attn_dispatch_triton.tiled.tiles import LOG2_E
from attn_dispatch_triton.tiled.tiling import LONGEST_STEP

# A finite bias stays finite in base-2 units, and above the forward's starting maximum.
LOWEST_BIAS = tl.constexpr(-1e38)
CELLS_PER_PROGRAM = 256


@triton.jit
def _bias_bits(rel_bias, global_bias, strides, head, cell, window, num_global, exact):
    span = 4 * window - 1
    x, y = (cell // span).to(tl.int64), (cell % span).to(tl.int64)
    is_relative = (cell >= 0) & (cell < span * span)
    bias = tl.zeros(cell.shape, tl.float32)
    if rel_bias is not None:
        head_stride, x_stride, y_stride = revealed(strides[0])
        offset = head * head_stride + x * x_stride + y * y_stride
        bias += tl.load(rel_bias + offset, is_relative, other=0.0).to(tl.float32)
    if global_bias is not None:
        head_stride, token_stride = revealed(strides[1])
        token = (span * span + num_global - 1 - cell).to(tl.int64)
        offset = head * head_stride + token * token_stride
        is_global = (token >= 0) & (token < num_global)
        bias += tl.load(global_bias + offset, is_global, other=0.0).to(tl.float32)
    bias = tl.where((bias < LOWEST_BIAS) & (bias != float("-inf")), LOWEST_BIAS, bias)
    far = (tl.minimum(x, y) < window - 1) | (tl.maximum(x, y) >= 3 * window)
    bias = tl.where((exact != 0) & far & is_relative, float("-inf"), bias * LOG2_E)
    return bias.to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit(do_not_specialize_on_alignment=["rel_bias", "global_bias"])
def fill_table(rel_bias, global_bias, table, strides, sizes, BLOCK: tl.constexpr):
    window, num_global, exact, margin, cells = revealed(sizes)
    programs = tl.cdiv(cells, BLOCK)
    head = (tl.program_id(0) // programs).to(tl.int64)
    cell = tl.program_id(0) % programs * BLOCK + tl.arange(0, BLOCK) - 1
    low = _bias_bits(rel_bias, global_bias, strides, head, cell, window, num_global, exact)
    high = _bias_bits(rel_bias, global_bias, strides, head, cell + 1, window, num_global, exact)
    pair = (low | (high << 32)).to(tl.int64, bitcast=True)
    tl.store(table + margin + head * cells + cell, pair, cell < cells - 1)


@triton.jit
def half_of(pair, second):
    return tl.where(second != 0, pair >> 32, pair).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def portable_gather(cells, index, direction):
    return tl.load(cells + index * direction)


@triton.jit
def ptx_gather(cells, index, direction):
    # `tl.load` would pick a layout of its own, and pass every tile through shared memory.
    return tl.inline_asm_elementwise(
        "{ .reg .b64 at; mad.wide.s32 at, $2, $3, $1; ld.global.nc.b64 $0, [at]; }",
        "=l,l,r,r",
        [cells.to(tl.int64), index, 8 * direction],
        dtype=tl.int64,
        is_pure=True,
        pack=1,
    )


def needs_table(args: SlidingChunk2dArgs) -> bool:
    if args.rel_bias is not None or args.global_bias is not None:
        return True
    return args.mode == "exact" and not uses_patches(args)


def table_stride(args: SlidingChunk2dArgs) -> int:
    return (4 * args.window - 1) ** 2 + args.num_global + 2


def margin(args: SlidingChunk2dArgs) -> int:
    """Unwritten cells before and after the tables, so that every gather stays in bounds.

    A step overhangs by at most 64 of the table's rows, and a patch by 32 rows and 31 cells.
    """
    return (LONGEST_STEP + 1) * 4 * args.window


def bias_strides(*biases: Tensor | None) -> tuple[tuple[int, ...], ...]:
    return tuple(hidden([0] if bias is None else bias.stride()) for bias in biases)


def table(problem: Problem, args: SlidingChunk2dArgs) -> Tensor | None:
    if not needs_table(args):
        return None
    heads, cells = args.q.shape[1], table_stride(args)
    if table not in problem.memo:
        problem.memo[table] = Launch(
            fill_table,
            (heads * -(-cells // CELLS_PER_PROGRAM),),
            strides=bias_strides(args.rel_bias, args.global_bias),
            sizes=hidden((args.window, args.num_global, args.mode == "exact", margin(args), cells)),
            BLOCK=CELLS_PER_PROGRAM,
        )
    filled = args.q.new_empty(heads * cells + 2 * margin(args), dtype=torch.int64)
    problem.memo[table](args.rel_bias, args.global_bias if args.num_global else None, filled)
    return filled
