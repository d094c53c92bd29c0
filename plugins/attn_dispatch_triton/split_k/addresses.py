"""Where things are in the tensors and in the workspace.

Strides arrive in units of ALIGN elements, which tells the compiler that rows are aligned without
a variant for each stride. A lane's rows go query by query, so that a tile of them holds a run of
queries.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

# Floats after a part's output: two statistics, padded to a whole memory sector.
PART_TAIL = tl.constexpr(8)


@triton.jit
def wide(index, stride):
    """The 64-bit product of an index that is not negative and a stride."""
    if stride.dtype == tl.int32:
        stride = stride.to(tl.uint32)  # One instruction, where a signed stride takes three.
    return tl.cast(index, tl.uint32).to(tl.int64) * stride


@triton.jit
def row_offsets(batch, head, query, strides, ALIGN: tl.constexpr):
    """Where rows are in q, the bias or the output."""
    return (wide(batch, strides[0]) + wide(head, strides[1]) + wide(query, strides[2])) * ALIGN


@triton.jit
def lse_offsets(lane, row, group, queries):
    return wide(lane, group * queries) + (row % group * queries + row // group)


@triton.jit
def locate_keys(paging, batch, first, in_tile, real, PAGE_SIZE: tl.constexpr):
    """The batch row or page of the keys `first + in_tile`, and their place in it as two terms."""
    table, table_batch, table_page, pages = paging
    slab, place = batch, in_tile
    if table is not None:
        key = (first + in_tile).to(tl.uint32)
        entry = table + wide(batch, table_batch) + wide(key // PAGE_SIZE, table_page)
        slab = tl.minimum(tl.maximum(tl.load(entry, real, 0), 0), pages - 1)
        first, place = 0, key % PAGE_SIZE
    return slab, first, place


@triton.jit
def key_rows(cache, location, ALIGN: tl.constexpr):
    """Pointers to located keys in one head of k or v."""
    head, slab_stride, key_stride = cache
    slab, first, place = location
    moving = wide(slab, slab_stride) + wide(first, key_stride)
    return head + (moving + wide(place, key_stride)) * ALIGN


@triton.jit
def load_channels(rows, exists, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """COUNT channels of `rows`, from FIRST on. Padding is never loaded, so it may hold NaN."""
    channel = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + channel, exists[:, None] & (channel < SIZE), 0.0)


@triton.jit
def load_pieces(rows, exists, BLOCK_D: tl.constexpr, REST_D: tl.constexpr, SIZE: tl.constexpr):
    """Rows of q or k as one tile, or as two where one would be mostly padding: 192 is 128 + 64."""
    first = load_channels(rows, exists, 0, BLOCK_D, SIZE)
    return (first, load_channels(rows, exists, BLOCK_D, REST_D, SIZE)) if REST_D else (first,)


@triton.jit
def part_of(workspace, slot, row, rows, BLOCK_V: tl.constexpr):
    """A row's unnormalised output, followed by its largest score and its sum of weights."""
    return workspace + (slot.to(tl.int64) * rows + row) * (BLOCK_V + PART_TAIL)


@triton.jit
def note_of(workspace, program, programs, row_tile, rows, BLOCK_V: tl.constexpr):
    """A balanced program's two integers, which follow all the parts."""
    notes = part_of(workspace, 2 * programs, 0, rows, BLOCK_V).to(tl.pointer_type(tl.int32))
    return notes + 2 * (row_tile * programs + program)
