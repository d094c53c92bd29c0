"""Which tokens to gather, in steps of bounded size, to compute a tiled op by dense attention.

`block_sparse`, `sliding_tile` and `sliding_chunk_2d` are one algorithm: a tile of queries visits
a list of keys. A backend that has only dense attention iterates over `steps`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.ops import block_sparse, sliding_chunk_2d, sliding_tile
from attn_dispatch.ops.block_sparse import BlockSparseArgs
from attn_dispatch.ops.sliding_chunk_2d import SlidingChunk2dArgs, bias_index, bias_table, crop_bias
from attn_dispatch.ops.sliding_tile import SlidingTileArgs, window_start

__all__ = [
    "Step",
    "TiledArgs",
    "bias_index",
    "bias_table",
    "crop_bias",
    "steps",
    "visible",
    "window_start",
]

TiledArgs = BlockSparseArgs | SlidingTileArgs | SlidingChunk2dArgs
"""The Args of any of the three tiled ops."""

# Token number of a slot that holds nothing. Sums of a few stay negative, so axes can be added.
_ABSENT = -(1 << 40)


class Step(NamedTuple):
    """`n` independent dense problems. Every query with a key to visit is in exactly one step."""

    batch: Tensor
    """`[n,1]`, as are `head` and `kv_head`."""
    head: Tensor
    kv_head: Tensor
    queries: Tensor
    """Token numbers, `[n,queries]`."""
    keys: Tensor
    """Token numbers, `[n,keys]`; always within the tensor."""
    padding: Tensor | None
    """`[n,keys]`, True for slots that hold no valid key."""
    visible: Tensor | None
    """`[n,1 or queries,keys]`, True = attend, padding included. A row may see nothing."""

    def read_queries(self, tensor: Tensor) -> Tensor:
        """Gather from a tensor whose axes start with `[B,H,Sq]`."""
        return tensor[self.batch, self.head, self.queries]

    def write_queries(self, tensor: Tensor, values: Tensor) -> None:
        """Store `values` where `read_queries` gathers, cast to the dtype of `tensor`."""
        tensor[self.batch, self.head, self.queries] = values.to(tensor.dtype)

    def read_keys(self, tensor: Tensor) -> Tensor:
        """Gather keys or values, with zeros for padding, which may hold NaN."""
        gathered = tensor[self.batch, self.kv_head, self.keys]
        if self.padding is not None:
            gathered[self.padding] = 0
        return gathered

    def add_keys(self, total: Tensor, values: Tensor) -> None:
        """Accumulate `[n,keys,D]` gradients into a contiguous `[B,Hkv,Skv,D]` tensor."""
        _, heads, length, head_size = total.shape
        rows = (self.batch * heads + self.kv_head) * length + self.keys
        values = values.to(total.dtype)
        if self.padding is not None:
            values = values.masked_fill(self.padding[..., None], 0)
        total.view(-1, head_size).index_add_(0, rows.flatten(), values.reshape(-1, head_size))


class _Group(NamedTuple):
    """Query tiles whose key lists have one length."""

    work: Tensor
    """Flat indices into `[B,H,tiles]`."""
    queries: Tensor
    """`[tiles,slots]`: the tokens of every tile."""
    key_count: int
    keys: Callable[[Tensor, Tensor, Tensor], Tensor]
    """The `[n,key_count]` key tokens for `[n]` batches, heads and tiles."""
    scanned: int = 0
    """How many elements `keys` gathers for each tile, in order to find them."""


def visible(args: TiledArgs, rows: Tensor) -> Tensor:
    """Which keys the queries numbered `rows` see: `[B or 1, H or 1, rows, keys]`."""
    if isinstance(args, BlockSparseArgs):
        return block_sparse.visible(args, rows)
    if isinstance(args, SlidingTileArgs):
        return sliding_tile.visible(args, rows)
    return sliding_chunk_2d.visible(args, rows)


def steps(args: TiledArgs, max_scores: int) -> Iterator[Step]:
    """Steps of at most `max_scores` scores, or of one query where even that is more.

    Planning reads masks and lengths, so on an accelerator it synchronises.
    """
    if isinstance(args, BlockSparseArgs):
        groups = _block_sparse(args)
    elif isinstance(args, SlidingTileArgs):
        groups = _sliding_tile(args)
    else:
        groups = _sliding_chunk_2d(args)
    for group in groups:
        yield from _split(args, group, max_scores)


def _split(args: TiledArgs, group: _Group, max_scores: int) -> Iterator[Step]:
    heads, tiles = args.q.shape[1], group.queries.shape[0]
    # Present queries go first, so that edge tiles of equal size can share steps without padding.
    queries = group.queries.gather(1, (group.queries < 0).byte().argsort(dim=1, stable=True))
    counts = (queries >= 0).sum(1)[group.work % tiles]
    for count in counts.unique().tolist():
        height = max(1, min(count, max_scores // group.key_count))
        # Gathered keys count as well: they outweigh the scores of a short tile.
        cost = max(height, args.q.shape[3]) * group.key_count
        cost = max(cost, group.scanned)
        for work in group.work[counts == count].split(max(1, max_scores // cost)):
            batch, head, tile = work // (heads * tiles), work // tiles % heads, work % tiles
            keys = group.keys(batch, head, tile)
            for rows in queries[tile, :count].split(height, 1):
                yield _step(args, batch[:, None], head[:, None], rows, keys)


def _step(args: TiledArgs, batch: Tensor, head: Tensor, queries: Tensor, keys: Tensor) -> Step:
    padding = keys < 0 if bool((keys < 0).any()) else None
    visible = None if padding is None else ~padding[:, None]
    keys = keys.clamp(min=0)
    if isinstance(args, SlidingChunk2dArgs) and args.mode == "exact":
        near = sliding_chunk_2d.sees(args, queries[..., None], keys[:, None])
        visible = near if visible is None else near & visible
    kv_head = head // (args.q.shape[1] // args.k.shape[1])
    return Step(batch, head, kv_head, queries, keys, padding, visible)


def _span(first: Tensor, count: int, end: Tensor | int) -> Tensor:
    """`[n,count]` numbers from each of `first`, absent from `end` on."""
    numbers = first[:, None] + torch.arange(count, device=first.device)
    return numbers.masked_fill(numbers >= end, _ABSENT)


def _box(axes: Sequence[Tensor]) -> Tensor:
    """All sums of one offset from each `[n,*]` axis, in row-major order."""
    return functools.reduce(lambda a, b: (a[:, :, None] + b[:, None]).flatten(1), axes)


def _all_work(args: TiledArgs, tiles: int) -> Tensor:
    batch, heads = args.q.shape[:2]
    return torch.arange(batch * heads * tiles, device=args.q.device).view(batch, heads, tiles)


def _block_sparse(args: BlockSparseArgs) -> Iterator[_Group]:
    batch, heads, length, _ = args.q.shape
    size = args.block_size
    valid = block_sparse.valid_keys(args).expand(batch, -1)
    mask = args.block_mask.expand(batch, heads, -1, -1)
    first = torch.arange(0, length, size, device=mask.device)
    queries = _span(first, min(size, length), length)
    width = min(size, args.k.shape[2])

    def keys(batch: Tensor, head: Tensor, tile: Tensor) -> Tensor:
        row, block = mask[batch, head, tile].nonzero(as_tuple=True)
        ends = block * size + valid[batch[row], block]
        return _span(block * size, width, ends[:, None]).view(len(tile), -1)

    counts = block_sparse.chosen_total(args.block_mask).expand(batch, heads, len(first))
    work = _all_work(args, len(first))
    for count in counts.unique().tolist():
        if count:
            yield _Group(work[counts == count], queries, count * width, keys, mask.shape[3])


def _video_offsets(args: SlidingTileArgs, axis: int, places: Tensor) -> Tensor:
    """What a position on one axis adds to a token's number; in both orders the axes just add."""
    if args.order == "raster":
        offsets = places * math.prod(args.canvas[axis + 1 :])
    else:
        between = math.prod(args.tile_counts[axis + 1 :]) * math.prod(args.tile)
        within = math.prod(args.tile[axis + 1 :])
        offsets = places // args.tile[axis] * between + places % args.tile[axis] * within
    return offsets.masked_fill(places < 0, _ABSENT)


def _sliding_tile(args: SlidingTileArgs) -> Iterator[_Group]:
    device, length, text = args.q.device, args.q.shape[2], args.text_tokens
    tiles = math.prod(args.tile_counts)
    positions = torch.unravel_index(torch.arange(tiles, device=device), args.tile_counts)
    ends = args.text_start + sliding_tile.valid_text(args).long()

    def extents(window: Sequence[int]) -> list[int]:
        return [min(w * t, c) for w, t, c in zip(window, args.tile, args.canvas, strict=True)]

    def tokens(window: Sequence[int], tile: Tensor) -> Tensor:
        axes = []
        for axis, extent in enumerate(extents(window)):
            count = args.tile_counts[axis]
            first = window_start(positions[axis][tile], window[axis], count)
            places = _span(first * args.tile[axis], extent, args.canvas[axis])
            axes.append(_video_offsets(args, axis, places))
        return _box(axes) + args.video_start

    def text_keys(batch: Tensor) -> Tensor:
        return _span(torch.full_like(batch, args.text_start), text, ends[batch, None])

    def window_keys(window: Sequence[int], batch: Tensor, _: Tensor, tile: Tensor) -> Tensor:
        return torch.cat([tokens(window, tile), text_keys(batch)], 1)

    def all_keys(batch: Tensor, *_: Tensor) -> Tensor:
        video = torch.arange(args.video_tokens, device=device) + args.video_start
        return torch.cat([video.expand(len(batch), -1), text_keys(batch)], 1)

    queries = tokens((1, 1, 1), torch.arange(tiles, device=device))
    work = _all_work(args, tiles)
    for window in dict.fromkeys(args.window):
        heads = [head for head, own in enumerate(args.window) if own == window]
        count = math.prod(extents(window)) + text
        yield _Group(
            work[:, heads].flatten(), queries, count, functools.partial(window_keys, window)
        )
    if text:
        text_queries = torch.arange(text, device=device)[None] + args.text_start
        yield _Group(_all_work(args, 1).flatten(), text_queries, length, all_keys)


def _sliding_chunk_2d(args: SlidingChunk2dArgs) -> Iterator[_Group]:
    device, length, w = args.q.device, args.q.shape[2], args.window
    starts = itertools.product(*(range(0, size, w) for size in args.grid))
    corners = torch.tensor(list(starts), device=device)
    everything = torch.arange(length, device=device)

    offset = (0, 0) if args.neighbor is None else sliding_chunk_2d.neighbor_offset(args)
    shift = torch.tensor([int(chunks) * w for chunks in offset], device=device)
    # The boxes that a chunk sees: how far each reaches past a chunk, and where that chunk is.
    boxes = [(w if args.neighbor is None else 0, corners)]
    if any(offset):
        boxes.append((0, corners + shift))

    def tokens(reach: int, chunks: Tensor) -> Tensor:
        axes = []
        for size, step, corner in zip(args.grid, (args.grid[1], 1), chunks.T, strict=True):
            first, end = corner - reach, (corner + w + reach)[:, None]
            if args.mode == "cyclic":
                places = _span(first, w + 2 * reach, end) % size
            else:
                places = _span(first.clamp(min=0), min(w + 2 * reach, size), end.clamp(max=size))
            axes.append((places * step).clamp(min=_ABSENT))
        return _box(axes) + args.num_global

    def neighbours(batch: Tensor, head: Tensor, tile: Tensor) -> Tensor:
        seen = [tokens(reach, chunks[tile]) for reach, chunks in boxes]
        return torch.cat([everything[: args.num_global].expand(len(tile), -1), *seen], 1)

    def all_keys(batch: Tensor, *_: Tensor) -> Tensor:
        return everything.expand(len(batch), -1)

    queries = tokens(0, corners)
    count = args.num_global + sum(tokens(reach, chunks[:1]).shape[1] for reach, chunks in boxes)
    yield _Group(_all_work(args, len(corners)).flatten(), queries, count, neighbours)
    if args.num_global:
        global_queries = everything[None, : args.num_global]
        yield _Group(_all_work(args, 1).flatten(), global_queries, length, all_keys)
