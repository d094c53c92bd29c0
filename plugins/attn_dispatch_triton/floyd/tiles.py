"""Addressing that all stages share.

Every stage is a batch of matrix products over one axis, i or k. A *slab* is one matrix of that
batch, and a program works on one tile of one slab. The host orders each tensor's strides as
(batch, head, slab, row), so that the same code serves either batching. A fifth number has the
integer type that offsets within a slab need.

A *span* is (first index, real size of the axis, offsets in the tile). Keeping the first index apart
makes a loop's step a scalar addition, and leaves the registers to the scores.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

# Origins, row strides and the outer strides of masks and biases arrive multiplied by this. Triton
# compiles anew when a member of a tuple moves between 1, a multiple of 16 and neither.
SPREAD = tl.constexpr(16)


@triton.constexpr_function
def padded(head_size):
    """The tile width for a head size: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (head_size - 1).bit_length())


@triton.jit
def _place(AXIS: tl.constexpr, REVERSED: tl.constexpr):
    place = tl.program_id(AXIS)
    if REVERSED:
        place = tl.num_programs(AXIS) - 1 - place
    return place


@triton.jit
def locate(tiles, REVERSED: tl.constexpr):
    """This program's (head, slab, tile), where `head` is (b, h).

    The tiles of a slab run together and so find its operands in L2. Stages alternate in direction,
    so that each begins with the heads that the last one left there.
    """
    program = _place(0, REVERSED)
    slab = (program.to(tl.uint32) // tl.cast(tiles, tl.uint32)).to(tl.int32)
    return (_place(2, REVERSED), _place(1, REVERSED)), slab, program - slab * tiles


@triton.jit
def real_sizes(lengths, origin, head, i, k, ni, nk, nj):
    """How much of a piece's i, k and j is no padding: none of any, for a slab in the padding.

    Of `i` and `k`, one is the slab and the other 0. `origin` is the piece's first (b, h, i, j).
    """
    if lengths is not None:
        nodes = tl.load(lengths + origin[0] // SPREAD + head[0])
        nodes = tl.minimum(tl.maximum(nodes, 0), 0x7FFFFFFF).to(tl.int32)
        ni = tl.minimum(nodes - origin[2] // SPREAD, ni).to(tl.int32)
        nk = tl.minimum(nodes, nk)
        nj = tl.minimum(nodes - origin[3] // SPREAD, nj).to(tl.int32)
        real = (i < ni) & (k < nk) & (nj > 0)
        ni, nk, nj = tl.where(real, ni, 0), tl.where(real, nk, 0), tl.where(real, nj, 0)
    return ni, nk, nj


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
def in_padding(part, size):
    """Which of a span's indices lie past its end, but on an axis of `size`."""
    return (part[2] >= part[1] - part[0]) & (part[2] < size - part[0])


@triton.jit
def matrix(tensor, strides, head, slab):
    """One slab of a [B,H,slab,row,D] tensor, for `load_rows` and `store_rows`."""
    offset = head[0].to(tl.int64) * strides[0] + head[1].to(tl.int64) * strides[1]
    row_stride = (strides[3] // SPREAD).to(strides[4].dtype)
    return tensor, offset + slab.to(tl.int64) * strides[2], row_stride


@triton.jit
def _row_pointers(source, rows, wanted, D: tl.constexpr, ALIGN: tl.constexpr):
    tensor, offset, stride = source
    start = tensor + offset // ALIGN * ALIGN + tl.multiple_of(rows[0] * stride, ALIGN)
    channels = tl.arange(0, padded(D))[None, :]
    valid = wanted[:, None]
    if padded(D) != D:
        valid = valid & (channels < D)
    return start + (tl.multiple_of(rows[2] * stride, ALIGN)[:, None] + channels), valid


@triton.jit
def load_rows(source, rows, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, valid = _row_pointers(source, rows, inside(rows), D, ALIGN)
    return tl.load(pointers, mask=valid, other=0.0)


@triton.jit
def store_rows(target, rows, values, D: tl.constexpr, ALIGN: tl.constexpr):
    pointers, valid = _row_pointers(target, rows, inside(rows), D, ALIGN)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=valid)


@triton.jit
def clear_padding(target, rows, size, D: tl.constexpr, ALIGN: tl.constexpr):
    """Writes zeros to the rows that `store_rows` leaves out, on an axis of `size`."""
    pointers, valid = _row_pointers(target, rows, in_padding(rows, size), D, ALIGN)
    tl.store(pointers, 0.0, mask=valid)


@triton.jit
def slab_index(head, i, ni):
    return (head[0].to(tl.int64) * tl.num_programs(1) + head[1]) * ni + i


@triton.jit
def pair_index(head, i, k, ni, nk):
    """Where (head, i, k) lies in a contiguous [B,H,I,K] tensor."""
    return slab_index(head, i, ni) * nk + k
