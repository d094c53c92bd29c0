"""The gradients of sliding_chunk_2d's biases: two more launches, without atomics."""

# mypy: allow-untyped-defs

from __future__ import annotations

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import Problem, SlidingChunk2dArgs
from attn_dispatch_triton.launch import Launch
from attn_dispatch_triton.limits import dot_precision
from attn_dispatch_triton.tiled import chunk_neighbor
from attn_dispatch_triton.tiled.backward import statistics_of, weights_of
from attn_dispatch_triton.tiled.chunk_bias import bias_strides, half_of, margin, table_stride
from attn_dispatch_triton.tiled.driver import layout_arguments, width
from attn_dispatch_triton.tiled.schedule import hidden, revealed
from attn_dispatch_triton.tiled.tiles import LOG2_E, channels_of, load_rows, plane_of
from attn_dispatch_triton.tiled.tiling import Stage, Walk, choose_tiling

TERMS_PER_STEP = 1024
WARPS_PER_MULTIPROCESSOR = 48


@triton.jit
def _wrapped(position, size, cyclic):
    """A position on one axis after wrapping, and whether it is on the grid."""
    wrapped = position + tl.where(position < 0, size, tl.where(position >= size, -size, 0))
    return wrapped, (wrapped == position) | (cyclic != 0)


@triton.jit(do_not_specialize_on_alignment=["neighbor"])
def sum_score_gradients(
    q,
    k,
    v,
    grad_out,
    statistics,
    table,
    neighbor,
    sums,
    strides,
    sizes,
    geometry,
    offset,
    scale,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Sum one tile of score gradients over many chunks and images, in registers.

    The neighbourhood is not cut at borders here, so a row and slot have the same bias in every
    chunk. With `neighbor` it is two chunks, one after the other. `sums` is
    `[H, splits, rows, slots]`.
    """
    heads, group, width, splits, share, slots, area, images = revealed(sizes)
    nx, ny, w, cyclic, num_global, margin, table_stride = revealed(geometry)
    slot_tiles, row_tiles = tl.cdiv(slots, STEP), tl.cdiv(w * w, ROWS)
    program = tl.program_id(0)
    slot = program % slot_tiles * STEP + tl.arange(0, STEP)
    row = program // slot_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    plane = program // slot_tiles // row_tiles
    head, split = plane // splits, plane % splits
    channels = channels_of(width, PADDED, ALIGN)
    wanted = (row < w * w)[:, None] & (slot < slots)[None, :]

    # Positions from the chunk's corner. Global keys take the corner, which is always on the grid.
    is_global = slot >= area
    row_x, row_y = row // w, row % w
    is_slot = slot < slots
    if offset is None:
        slot_x, slot_y = slot // (3 * w) - w, slot % (3 * w) - w
    else:
        dx, dy = chunk_neighbor.offset_of(neighbor, *revealed(offset))
        is_far = slot >= w * w
        slot_x = slot // w + tl.where(is_far, (dx - 1) * w, 0)
        slot_y = slot % w + tl.where(is_far, dy * w, 0)
        is_slot &= (slot < w * w) | is_global | ((dx | dy) != 0)
    slot_x, slot_y = tl.where(is_global, 0, slot_x), tl.where(is_global, 0, slot_y)
    span = 4 * w - 1
    cell = (row_x * span + row_y)[:, None] - (slot_x * span + slot_y)[None, :] + span * span // 2
    cell = tl.where(is_global[None, :], span * span + num_global - 1 - (slot[None, :] - area), cell)
    table += margin + head.to(tl.int64) * table_stride
    bias = half_of(tl.load(table + cell, wanted, other=0), 0)

    tokens, chunks_y = num_global + nx * ny, tl.cdiv(ny, w)
    items = tl.cdiv(nx, w) * chunks_y * images
    start, stop = split * share, tl.minimum(items, (split + 1) * share)
    total = tl.zeros((ROWS, STEP), tl.float32)
    # Images are the inner loop, where tokens and masks then stay the same.
    for chunk in tl.range(start // images, tl.cdiv(stop, images), disable_licm=True):
        x, y = chunk // chunks_y * w, chunk % chunks_y * w
        query = num_global + (x + row_x) * ny + y + row_y
        has_query = (row_x < tl.minimum(w, nx - x)) & (row_y < ny - y)
        pair = 2 * tl.where(has_query, query, -1)[:, None] + tl.arange(0, 2)[None, :]
        key_x, on_x = _wrapped(x + slot_x, nx, cyclic)
        key_y, on_y = _wrapped(y + slot_y, ny, cyclic)
        key = tl.where(is_global, slot - area, num_global + key_x * ny + key_y)
        has_key = on_x & on_y & is_slot
        masked_bias = tl.where(has_key[None, :], bias, float("-inf"))
        first = chunk * images
        end = tl.where(tl.max(has_key.to(tl.int32)) > 0, tl.minimum(stop - first, images), 0)
        for image in range(tl.maximum(start - first, 0), end):
            batch = tl.cast(image, tl.int32)  # the interpreter counts with Python integers
            q_plane = plane_of(q, strides[0], batch, head, channels, ALIGN)
            k_plane = plane_of(k, strides[1], batch, head // group, channels, ALIGN)
            v_plane = plane_of(v, strides[2], batch, head // group, channels, ALIGN)
            grad_plane = plane_of(grad_out, strides[3], batch, head, channels, ALIGN)
            q_tile, k_tile = load_rows(q_plane, query, has_query), load_rows(k_plane, key, has_key)
            grad_tile = load_rows(grad_plane, query, has_query)
            v_tile = load_rows(v_plane, key, has_key)
            pairs = tl.load(statistics_of(statistics, batch * heads + head, tokens) + pair)
            lse, delta = tl.split(pairs)
            scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION) * (scale * LOG2_E)
            weights = weights_of(scores + masked_bias - lse[:, None], q_tile.shape[1])
            grad_weights = tl.dot(grad_tile, v_tile.T, input_precision=PRECISION)
            total += weights * (grad_weights - delta[:, None])
    sums += (plane.to(tl.int64) * w * w + row[:, None]) * slots + slot[None, :]
    tl.store(sums, total, wanted)


@triton.jit(do_not_specialize_on_alignment=["neighbor"])
def fold_sums(sums, neighbor, grad_rel, grad_global, strides, sizes, offset, BLOCK: tl.constexpr):
    """Add up all the sums that belong to one bias."""
    w, splits, slots, area, rel_cells, cells = revealed(sizes)
    head, cell = (tl.program_id(0) // cells).to(tl.int64), tl.program_id(0) % cells
    span = 4 * w - 1
    x, y, token = cell // span, cell % span, cell - rel_cells
    terms = splits * w * w
    sums += head * terms * slots

    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, terms, BLOCK):
        term = first + tl.arange(0, BLOCK)
        slot_x, slot_y = term // w % w + 3 * w - 1 - x, term % w + 3 * w - 1 - y
        near = (tl.minimum(slot_x, slot_y) >= 0) & (tl.maximum(slot_x, slot_y) < 3 * w)
        if offset is None:
            slot = slot_x * 3 * w + slot_y
        else:
            dx, dy = chunk_neighbor.offset_of(neighbor, *revealed(offset))
            is_own = (slot_x // w == 1) & (slot_y // w == 1)
            near &= is_own | ((slot_x // w == 1 + dx) & (slot_y // w == 1 + dy))
            slot = tl.where(is_own, 0, w * w) + slot_x % w * w + slot_y % w
        slot = tl.where(token >= 0, area + token, slot)
        wanted = (near | (token >= 0)) & (term < terms)
        total += tl.load(sums + term.to(tl.int64) * slots + slot, wanted, other=0.0)

    if grad_rel is not None:
        head_stride, x_stride, y_stride = revealed(strides[0])
        target = grad_rel + head * head_stride + x * x_stride + y * y_stride
        tl.store(target, tl.sum(total).to(grad_rel.dtype.element_ty), token < 0)
    if grad_global is not None:
        head_stride, token_stride = revealed(strides[1])
        target_global = grad_global + head * head_stride + token * token_stride
        tl.store(target_global, tl.sum(total).to(grad_global.dtype.element_ty), token >= 0)


def _share(images: int, chunks: int, splits: int) -> int:
    """How many (chunk, image) pairs one program sums, if about `splits` share the work."""
    share = -(-images * chunks // splits)
    # Programs that go through the images in step find their neighbours' keys in the cache.
    if share >= images:
        return share // images * images
    return -(-images // (images // share))


def _gradient_launches(
    problem: Problem,
    args: SlidingChunk2dArgs,
    inputs: Sequence[Tensor],
    offset: chunk_neighbor.Offset,
    grad_rel: Tensor | None,
    grad_global: Tensor | None,
) -> tuple[Launch, Launch, tuple[int, ...]]:
    (batch, heads, _, _), (nx, ny), w = args.q.shape, args.grid, args.window
    seen, codes = (9, None) if args.neighbor is None else (2, hidden(offset))
    area, rel_cells = (0, 0) if grad_rel is None else (seen * w * w, (4 * w - 1) ** 2)
    global_cells = 0 if grad_global is None else args.num_global
    slots, cells = area + global_cells, rel_cells + global_cells
    tiling = choose_tiling(problem, Stage.BIAS, walk=Walk(tokens=w * w))
    tiles = heads * -(-w * w // tiling.rows) * -(-slots // tiling.step)
    chunks = -(-nx // w) * -(-ny // w)
    programs = WARPS_PER_MULTIPROCESSOR // tiling.warps * problem.device.multiprocessors
    share = _share(batch, chunks, max(1, programs // tiles))
    splits = -(-batch * chunks // share)
    group = heads // args.k.shape[1]
    summing = Launch(
        sum_score_gradients,
        (tiles * splits,),
        **layout_arguments(problem, inputs),
        sizes=hidden((heads, group, width(problem), splits, share, slots, area, batch)),
        geometry=hidden(
            (nx, ny, w, args.mode == "cyclic", args.num_global, margin(args), table_stride(args))
        ),
        offset=codes,
        scale=args.scale,
        ROWS=tiling.rows,
        STEP=tiling.step,
        PRECISION=dot_precision(problem),
        **tiling.options,
    )
    folding = Launch(
        fold_sums,
        (heads * cells,),
        strides=bias_strides(grad_rel, grad_global),
        sizes=hidden((w, splits, slots, area, rel_cells, cells)),
        offset=codes,
        BLOCK=TERMS_PER_STEP,
    )
    return summing, folding, (heads, splits, w * w, slots)


def write_gradients(
    problem: Problem,
    args: SlidingChunk2dArgs,
    inputs: Sequence[Tensor],
    filled: Tensor,
    grads: Mapping[str, Tensor],
) -> None:
    """`inputs` is what `run_backward` returns, and `filled` the table."""
    biases = grads.get("rel_bias"), grads.get("global_bias") if args.num_global else None
    if biases[0] is None and biases[1] is None:
        return
    strided = inputs[:4]
    offset, neighbor = chunk_neighbor.for_launch(args.neighbor)
    key = (write_gradients, dot_precision(problem), offset, *grads, *[t.stride() for t in strided])
    if key not in problem.memo:
        problem.memo[key] = _gradient_launches(problem, args, strided, offset, *biases)
    summing, folding, shape = problem.memo[key]
    sums = inputs[-1].new_empty(shape)
    summing(*inputs, filled, neighbor, sums)
    folding(sums, neighbor, *biases)
