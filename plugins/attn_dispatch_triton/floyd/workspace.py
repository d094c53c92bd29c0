"""Tiles of the workspace, which holds one number for each score.

A *layout* is the (i, run, k) strides of a tensor [head and i, run, k, RUN], where a *run* is RUN
pivots in a row, and then a number of the integer type that offsets within a head need. A *sheet* is
one slab's matrix in it: (offset, row stride, run stride).
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.tiles import indices, inside, slab_index

# A run of 16-bit scores fills one 128-byte line.
RUN_BITS = tl.constexpr(6)
RUN = tl.constexpr(1 << RUN_BITS.value)
# Rows are written up to a multiple of this, a whole sector, with zeros past the last pivot.
SECTOR = tl.constexpr(16)
FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def sheet_at_i(layout, head, i, ni):
    """The [k, j] matrix."""
    run_stride = layout[1].to(layout[3].dtype)
    return slab_index(head, i, ni) * layout[0], layout[2], run_stride


@triton.jit
def sheet_at_k(layout, head, k, ni):
    """The [i, j] matrix."""
    offset = slab_index(head, 0, ni) * layout[0] + k.to(tl.int64) * layout[2]
    return offset, layout[0].to(layout[3].dtype), layout[1].to(layout[3].dtype)


@triton.jit
def _pointers(workspace, sheet, rows, pivots, wanted):
    offset, row_stride, run_stride = sheet
    first, nj, columns = tl.cast(pivots[0], tl.int32), pivots[1], pivots[2]
    valid = wanted[:, None] & (columns < tl.cdiv(nj, SECTOR) * SECTOR - first)[None, :]
    corner = tl.cast(rows[0], run_stride.dtype) * row_stride + (first >> RUN_BITS) * run_stride
    if columns.shape[0] < RUN:
        corner += tl.multiple_of(first & (RUN - 1), SECTOR)
    elif columns.shape[0] > RUN:
        columns = columns // RUN * run_stride + columns % RUN
    inner = rows[2].to(run_stride.dtype)[:, None] * row_stride + columns[None, :]
    return workspace + offset + corner + inner, valid


@triton.jit
def load_tile(workspace, sheet, rows, pivots):
    pointers, valid = _pointers(workspace, sheet, rows, pivots, inside(rows))
    return tl.load(pointers, mask=valid, other=0)


@triton.jit
def store_tile(workspace, sheet, rows, pivots, values, OWN_MASK: tl.constexpr = False):
    """OWN_MASK spells the mask otherwise, or that of a prefetched load is kept for it."""
    wanted = indices(rows) < rows[1] if OWN_MASK else inside(rows)
    pointers, valid = _pointers(workspace, sheet, rows, pivots, wanted)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=valid)


@triton.jit
def store_scores(scores, low_bits, sheet, rows, pivots, values):
    """In fp16 they saturate, and `low_bits`, if given, get the next eight bits of each."""
    if scores.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -FP16_MAX, FP16_MAX, tl.PropagateNan.ALL)
    if low_bits is not None:
        bits = values.to(tl.int32, bitcast=True)
        store_tile(low_bits, sheet, rows, pivots, bits >> 5)
        values = (bits & -0x2000).to(tl.float32, bitcast=True)
    store_tile(scores, sheet, rows, pivots, values)


@triton.jit
def with_low_bits(scores, low_bits):
    bits = scores.to(tl.int32, bitcast=True) | ((low_bits.to(tl.int32) << 5) & 0x1FE0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_scores(scores, low_bits, sheet, rows, pivots):
    values = load_tile(scores, sheet, rows, pivots).to(tl.float32)
    if low_bits is not None:
        values = with_low_bits(values, load_tile(low_bits, sheet, rows, pivots))
    return values
