"""Addressing that all stages share.

Every stage is a batch of matrix products over one axis, i or k. A *slab* is one matrix of that
batch, and a program works on one tile of one slab. The host orders each tensor's strides as
(batch, head, slab, row), so that the same code serves either batching.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

# The workspace keeps this many pivots side by side: 128 bytes of 16-bit scores.
PIVOT_RUN = tl.constexpr(64)


@triton.constexpr_function
def padded(head_size):
    """The tile width for a head size: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (head_size - 1).bit_length())


@triton.jit
def locate(tiles, slabs):
    """This program's (head, slab, tile), where `head` counts through the batch too.

    The grid has one axis because the others end at 65,535. The tiles of a slab run together and
    so find its operands in L2.
    """
    program = tl.program_id(0)
    slab = program // tiles
    return slab // slabs, slab % slabs, program % tiles


@triton.jit
def matrix(tensor, strides, head, heads, slab):
    """One slab of a [B,H,slab,row,D] tensor, for `load_rows` and `store_rows`."""
    offset = (head // heads).to(tl.int64) * strides[0] + (head % heads).to(tl.int64) * strides[1]
    return tensor, offset + slab.to(tl.int64) * strides[2], strides[3]


@triton.jit
def _row_pointers(source, rows, count, D: tl.constexpr, ALIGN: tl.constexpr):
    tensor, offset, row_stride = source
    starts = tl.multiple_of(offset + rows.to(tl.int64) * row_stride, ALIGN)
    channels = tl.arange(0, padded(D))[None, :]
    inside = rows[:, None] < count
    if padded(D) != D:
        inside = inside & (channels < D)
    return tensor + starts[:, None] + channels, inside


@triton.jit
def load_rows(source, rows, count, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, inside = _row_pointers(source, rows, count, D, ALIGN)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_rows(target, rows, count, values, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, inside = _row_pointers(target, rows, count, D, ALIGN)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def sheet(workspace, strides, head, slab):
    """One slab of a workspace, whose strides are (head, slab, row, run of pivots)."""
    start = workspace + head.to(tl.int64) * strides[0] + slab.to(tl.int64) * strides[1]
    return start, strides[2], strides[3]


@triton.jit
def _score_pointers(source, rows, count, pivots, nj):
    start, row_stride, run_stride = source
    columns = (pivots // PIVOT_RUN).to(tl.int64) * run_stride + pivots % PIVOT_RUN
    # Rows are written up to a whole vector, with zeros past the last pivot.
    inside = (rows[:, None] < count) & (pivots[None, :] < tl.cdiv(nj, 16) * 16)
    return start + rows[:, None].to(tl.int64) * row_stride + columns[None, :], inside


@triton.jit
def load_scores(source, rows, count, pivots, nj):
    pointers, inside = _score_pointers(source, rows, count, pivots, nj)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_scores(target, rows, count, pivots, nj, values):
    pointers, inside = _score_pointers(target, rows, count, pivots, nj)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def pair_index(head, i, k, ni, nk):
    """Where (head, i, k) lies in a contiguous [B,H,I,K] tensor."""
    return (head.to(tl.int64) * ni + i) * nk + k
