"""Addressing that all stages share.

Every stage is a batch of matrix products over one axis, i or k. A *slab* is one matrix of that
batch, and a program works on one tile of one slab. The host orders each tensor's strides as
(batch, head, slab, row), so that the same code serves either batching.

A *span* is (first index, size of the axis, offsets in the tile). Keeping the first index apart
makes a loop's step a scalar addition, and leaves the registers to the scores.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

# A workspace is [head, i, run, k, RUN]. A run of 16-bit scores fills one 128-byte line.
RUN = tl.constexpr(64)

# Row strides arrive multiplied by the tallest tile. Triton types an integer by its value, so the
# offsets inside a tile are computed in 32 bits exactly when they fit.
TALLEST_TILE = tl.constexpr(256)


@triton.constexpr_function
def padded(head_size):
    """The tile width for a head size: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (head_size - 1).bit_length())


@triton.jit
def locate(tiles, slabs, REVERSED: tl.constexpr):
    """This program's (head, slab, tile), where `head` counts through the batch too.

    The grid has one axis because the others end at 65,535. The tiles of a slab run together and
    so find its operands in L2. Stages alternate in direction, so that each begins with the heads
    that the last one left there.
    """
    program = tl.program_id(0)
    if REVERSED:
        program = tl.num_programs(0) - 1 - program
    slab = program // tiles
    return slab // slabs, slab % slabs, program % tiles


@triton.jit
def span(first, size, LENGTH: tl.constexpr):
    return first, size, tl.arange(0, LENGTH)


@triton.jit
def indices(part):
    return part[0] + part[2]


@triton.jit
def inside(part):
    return part[2] < part[1] - part[0]


@triton.jit
def matrix(tensor, strides, head, heads, slab):
    """One slab of a [B,H,slab,row,D] tensor, for `load_rows` and `store_rows`."""
    offset = (head // heads).to(tl.int64) * strides[0] + (head % heads).to(tl.int64) * strides[1]
    return tensor, offset + slab.to(tl.int64) * strides[2], strides[3] // TALLEST_TILE


@triton.jit
def _row_pointers(source, rows, D: tl.constexpr, ALIGN: tl.constexpr):
    tensor, offset, stride = source
    start = tensor + tl.multiple_of(offset + tl.cast(rows[0], tl.int64) * stride, ALIGN)
    channels = tl.arange(0, padded(D))[None, :]
    valid = inside(rows)[:, None]
    if padded(D) != D:
        valid = valid & (channels < D)
    return start + (tl.multiple_of(rows[2] * stride, ALIGN)[:, None] + channels), valid


@triton.jit
def load_rows(source, rows, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, valid = _row_pointers(source, rows, D, ALIGN)
    return tl.load(pointers, mask=valid, other=0.0)


@triton.jit
def store_rows(target, rows, values, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, valid = _row_pointers(target, rows, D, ALIGN)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=valid)


@triton.jit
def pair_index(head, i, k, ni, nk):
    """Where (head, i, k) lies in a contiguous [B,H,I,K] tensor."""
    return (head.to(tl.int64) * ni + i) * nk + k


@triton.jit
def sheet_at_i(head, i, ni, nk, nj):
    """The (offset, row stride, run stride) of a workspace's [k, j] matrix."""
    return pair_index(head, i, 0, ni, nk) * tl.cdiv(nj, RUN) * RUN, RUN, nk.to(tl.int64) * RUN


@triton.jit
def sheet_at_k(head, k, ni, nk, nj):
    """The same for an [i, j] matrix."""
    offset, _, run_stride = sheet_at_i(head, 0, ni, nk, nj)
    return offset + k.to(tl.int64) * RUN, run_stride * tl.cdiv(nj, RUN), run_stride


@triton.jit
def _score_pointers(workspace, sheet, rows, pivots):
    offset, row_stride, run_stride = sheet
    first, nj, columns = pivots
    offset += tl.cast(rows[0], tl.int64) * row_stride + first // RUN * run_stride
    # Rows are written up to a whole sector, with zeros past the last pivot.
    valid = inside(rows)[:, None] & (columns < tl.cdiv(nj, 16) * 16 - first)[None, :]
    if columns.shape[0] < RUN:
        offset += first - first // RUN * RUN
    elif columns.shape[0] > RUN:
        columns = columns // RUN * run_stride + columns % RUN
    return workspace + offset + (rows[2][:, None] * row_stride + columns[None, :]), valid


@triton.jit
def load_scores(workspace, sheet, rows, pivots):
    pointers, valid = _score_pointers(workspace, sheet, rows, pivots)
    return tl.load(pointers, mask=valid, other=0.0)


@triton.jit
def store_scores(workspace, sheet, rows, pivots, values):
    pointers, valid = _score_pointers(workspace, sheet, rows, pivots)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=valid)
