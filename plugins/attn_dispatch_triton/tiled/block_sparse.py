"""block_sparse: a first launch turns the mask into lists of tiles, which the main loops walk.

There is one list for each block that a program can own. It holds the number of entries, the
block's number of valid tokens, the entries, and one spare place for the read-ahead. An entry is a
tile's index and its number of valid tokens; tiles without any are left out.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import BlockSparseArgs, Problem, Result, Upstream, unexpanded
from attn_dispatch_triton.launch import Launch
from attn_dispatch_triton.tiled.driver import (
    Pass,
    Tables,
    TokenView,
    described,
    run_backward,
    run_forward,
)
from attn_dispatch_triton.tiled.schedule import Rows, Visit, hidden, revealed, schedule_for
from attn_dispatch_triton.tiled.tiling import Stage, choose_tiling

HEADER = tl.constexpr(2)
COUNT_BITS = tl.constexpr(8)
COUNT_MASK = tl.constexpr(255)
SCAN_WIDTH = 512


@triton.jit(do_not_specialize_on_alignment=["mask", "block_sizes"])
def list_tiles(mask, block_sizes, lists, strides, sizes, SCAN: tl.constexpr):
    heads, block_size, step, own_tokens, visited_tokens, capacity, transposed = revealed(sizes)
    batch_stride, head_stride, own_stride, visited_stride = revealed(strides[0])
    own_blocks = tl.cdiv(own_tokens, block_size)
    index = tl.program_id(0).to(tl.int64)
    own, matrix = index % own_blocks, index // own_blocks
    batch = matrix // heads
    mask += batch * batch_stride + matrix % heads * head_stride + own * own_stride
    lists += index * capacity

    own_size = tl.minimum(own_tokens - own * block_size, block_size)
    if block_sizes is not None:
        sizes_batch_stride, sizes_stride = revealed(strides[1])
        block_sizes += batch * sizes_batch_stride
        stated = tl.load(block_sizes + own * sizes_stride, transposed != 0, other=block_size)
        own_size = tl.minimum(own_size, tl.maximum(stated, 0))

    length = 0
    for first in range(0, tl.where(own_size > 0, tl.cdiv(visited_tokens, step), 0), SCAN):
        tile = first + tl.arange(0, SCAN)
        block = (tile * step // block_size).to(tl.int64)
        count = tl.minimum(visited_tokens - tile * step, step)
        chosen = tl.load(mask + block * visited_stride, count > 0, other=0) != 0
        if block_sizes is not None:
            wanted = chosen & (transposed == 0)
            size = tl.load(block_sizes + block * sizes_stride, wanted, other=block_size)
            size = tl.minimum(tl.maximum(size, 0), block_size).to(tl.int32)
            count = tl.minimum(count, size - tile * step % block_size)
        kept = chosen & (count > 0)
        place = length + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(lists + HEADER + place, (tile << COUNT_BITS) | count, kept)
        length += tl.sum(kept.to(tl.int32))
    tl.store(lists, length)
    tl.store(lists + 1, own_size.to(tl.int32))
    tl.store(lists + HEADER + length, 0)


@triton.jit
def _list_of(S: tl.constexpr, geometry, tables, batch, head, tile):
    """A program's first token and its list."""
    tokens, block_size, batch_stride, head_stride, capacity = revealed(geometry)
    # Backwards, since text tokens come last and their dense rows should not be left to the end.
    first = (tl.cdiv(tokens, S.rows) - 1 - tile) * S.rows
    index = batch.to(tl.int64) * batch_stride + head * head_stride + first // block_size
    return first, tables[0] + index * capacity


@triton.jit
def _own(S: tl.constexpr, geometry, tables, batch, head, tile):
    tokens, block_size, _, _, _ = revealed(geometry)
    first, entries = _list_of(S, geometry, tables, batch, head, tile)
    lane = tl.arange(0, S.rows)
    exists = first + lane < tokens
    valid = first % block_size + lane < tl.load(entries + 1) if S.transposed else exists
    return Rows(first + lane, exists, valid, tl.full((), -1, tl.int32))


@triton.jit
def _start(S: tl.constexpr, geometry, tables, batch, head, tile):
    _, entries = _list_of(S, geometry, tables, batch, head, tile)
    return tl.load(entries), entries + HEADER, tl.load(entries + HEADER)


@triton.jit
def _visit(S: tl.constexpr, entries, entry, step):
    # The valid tokens go at the end of the tile. In the descriptor's view, what precedes them then
    # has a negative coordinate, so the copy engine writes zeros and never reads the padding.
    first = (entry >> COUNT_BITS) * S.step
    shift = (entry & COUNT_MASK) - S.step
    token = first + shift + tl.arange(0, S.step)
    # Reading the next entry a step ahead keeps it off the path of the tile loads.
    following = tl.load(entries + step + 1)
    return Visit(token, token >= first, shift < 0, (first, shift), following)


def _lengths(args: BlockSparseArgs, stage: Stage) -> tuple[int, int]:
    """How many tokens a stage owns, and how many it visits."""
    queries, keys = args.q.shape[2], args.k.shape[2]
    return (keys, queries) if stage is Stage.KEYS else (queries, keys)


def _lists_shape(args: BlockSparseArgs, stage: Stage, step: int) -> tuple[int, int, int, int]:
    own, visited = _lengths(args, stage)
    batch, heads = unexpanded(args.block_mask).shape[:2]
    if args.kv_block_sizes is not None:
        batch = max(batch, unexpanded(args.kv_block_sizes).shape[0])
    return batch, heads, -(-own // args.block_size), HEADER.value + -(-visited // step) + 1


def _describe(problem: Problem, stage: Stage) -> Pass:
    args: BlockSparseArgs = problem.args
    tiling = choose_tiling(problem, stage, args.block_size)
    own, visited = _lengths(args, stage)
    batch, heads, blocks, capacity = _lists_shape(args, stage, tiling.step)
    strides = (heads * blocks if batch > 1 else 0, blocks if heads > 1 else 0)
    view = TokenView((visited, tiling.step), (1, 1), (1, tiling.step))
    return Pass(
        schedule_for(stage, tiling, own=_own, start=_start, visit=_visit),
        tiling,
        tiles=-(-own // tiling.rows),
        geometry=(own, args.block_size, *strides, capacity),
        view=view if tiling.descriptors else None,
    )


def _broadcast_strides(tensor: Tensor | None) -> list[int]:
    if tensor is None:
        return [0, 0]
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [0 if size == 1 else stride for size, stride in axes]


def _lists(problem: Problem, args: BlockSparseArgs, stage: Stage) -> Tables:
    key = _lists, stage
    if key not in problem.memo:
        step = described(problem, _describe, stage).tiling.step
        shape = batch, heads, blocks, capacity = _lists_shape(problem.args, stage, step)
        transposed = stage is Stage.KEYS
        mask = args.block_mask.mT if transposed else args.block_mask
        sizes = (heads, args.block_size, step, *_lengths(args, stage), capacity, transposed)
        strides = tuple(hidden(_broadcast_strides(t)) for t in (mask, args.kv_block_sizes))
        launch = Launch(
            list_tiles,
            (batch * heads * blocks,),
            strides=strides,
            sizes=hidden(sizes),
            SCAN=SCAN_WIDTH,
        )
        problem.memo[key] = launch, shape
    launch, shape = problem.memo[key]
    lists = args.q.new_empty(shape, dtype=torch.int32)
    launch(args.block_mask, args.kv_block_sizes, lists)
    return lists, None


def forward(problem: Problem, args: BlockSparseArgs, result: Result) -> None:
    run_forward(problem, args, result, _describe, _lists(problem, args, Stage.FORWARD))


def backward(
    problem: Problem,
    args: BlockSparseArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    run_backward(
        problem, args, result, upstream, grads, _describe, lambda s: _lists(problem, args, s)
    )
