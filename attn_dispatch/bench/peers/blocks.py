"""The tiled ops as patterns of whole blocks, for the peers that take lists of blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Runner, reordered
from attn_dispatch.ops import sliding_tile
from attn_dispatch.plugin import BlockSparseArgs, SlidingChunk2dArgs, SlidingTileArgs

BLOCK_SIZES = (128, 64)
"""What these peers take, the faster first."""
# The faster size is worth this much more padding.
PADDING_MARGIN = 1.05


@dataclass(frozen=True)
class Blocks:
    qkv: tuple[Tensor, ...]
    chosen: Tensor
    """Boolean, `[B or 1, H or 1, query blocks, key blocks]`."""
    size: int
    valid_keys: Tensor | None = None
    """`[key blocks]`, where some are short."""
    order: Tensor | None = None
    """As in `Runner`, where `qkv` are sorted copies."""

    @property
    def trains(self) -> bool:
        return self.qkv[0].requires_grad

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        return Runner(forward) if self.order is None else Runner(forward, self.qkv, self.order)


def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A boolean block matrix as each row's count and its chosen columns first."""
    columns = blocks.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), columns.int()


def tile_blocks(args: SlidingTileArgs, sizes: tuple[int, ...] = BLOCK_SIZES) -> Blocks:
    """In blocks of the first of `sizes` that divides both a tile and the text."""
    whole = [size for size in sizes if math.gcd(math.prod(args.tile), args.text_tokens) % size == 0]
    if args.order != "tile" or not whole:
        raise DeclinedError(f"it is run in tile order only, on whole blocks of {sizes[-1]}")
    # Each block is all seen or all hidden, so the block matrix is the pattern of a problem that
    # has one token for each block.
    size = whole[0]
    per_tile, (frames, rows, columns) = math.prod(args.tile) // size, args.tile_counts
    firsts = args.q[:1, :, ::size]
    coarse = args._replace(
        q=firsts, k=firsts, canvas=(frames, rows, columns * per_tile), tile=(1, 1, per_tile)
    )
    chosen = sliding_tile.visible(coarse, torch.arange(firsts.shape[2], device=firsts.device))
    return Blocks(args[:3], chosen, size)


def _copies(args: Any, order: Tensor) -> tuple[Tensor, ...]:
    """A peer's own q, k and v, which are leaves if ours are."""
    return tuple(reordered(t.detach(), order).requires_grad_(t.requires_grad) for t in args[:3])


def _tile_of_each_token(args: SlidingTileArgs) -> Tensor:
    """In raster order. The text counts as one more tile."""
    device, first = args.q.device, args.video_start > 0
    tiles = torch.zeros((), dtype=torch.long, device=device)
    for length, side, count in zip(args.canvas, args.tile, args.tile_counts, strict=True):
        tiles = tiles[..., None] * count + torch.arange(length, device=device) // side
    text = tiles.new_full((args.text_tokens,), 0 if first else math.prod(args.tile_counts))
    return torch.cat([text, tiles.flatten() + 1] if first else [tiles.flatten(), text])


def _padded_tile_blocks(args: SlidingTileArgs, sizes: tuple[int, ...]) -> Blocks:
    """A video in raster order as a user of these peers would lay it out: tile by tile, each padded
    to whole blocks."""
    tiles, tokens = _tile_of_each_token(args), args.q.shape[2]
    volumes = tiles.bincount()
    padded = {size: int((-(-volumes // size)).sum()) * size for size in sizes}
    size = next(size for size in padded if padded[size] <= PADDING_MARGIN * min(padded.values()))
    counts = -(-volumes // size)
    tile_of_block = torch.repeat_interleave(counts)
    place = torch.arange(len(tile_of_block), device=tiles.device)
    place -= (counts.cumsum(0) - counts)[tile_of_block]
    valid = (volumes[tile_of_block] - place * size).clamp(max=size)
    order = tiles.new_full((padded[size],), tokens)
    order[(torch.arange(size, device=tiles.device) < valid[:, None]).flatten()] = tiles.argsort(
        stable=True
    )

    one_each = args.q[:1, :, : len(volumes)]
    coarse = args._replace(q=one_each, k=one_each, canvas=args.tile_counts, tile=(1, 1, 1))
    chosen = sliding_tile.visible(coarse, tile_of_block)[..., tile_of_block]
    valid_keys = valid.int() if int(valid.min()) < size else None
    return Blocks(_copies(args, order), chosen, size, valid_keys, order)


def sorted_into_chunks(args: SlidingChunk2dArgs) -> tuple[tuple[Tensor, ...], Tensor]:
    """Copies of q, k and v with the tokens of each chunk together, and that order."""
    (height, width), window = args.grid, args.window
    if height % window or width % window or args.num_global:
        raise DeclinedError("chunk order needs whole chunks and no global tokens")
    order = torch.arange(height * width, device=args.q.device)
    order = order.view(-1, window, width // window, window).transpose(1, 2).flatten()
    return _copies(args, order), order


def _chunk_blocks(args: SlidingChunk2dArgs) -> Blocks:
    size = args.window**2
    if size not in BLOCK_SIZES or args.rel_bias is not None or args.mode != "chunk":
        raise DeclinedError('it is run on chunks of 64 tokens only, in mode "chunk" without biases')
    if args.neighbor is not None:
        raise DeclinedError("it is not run with `neighbor`")
    copies, order = sorted_into_chunks(args)
    places = torch.cartesian_prod(*(torch.arange(side // args.window) for side in args.grid))
    near = (places[:, None] - places).abs().amax(-1) <= 1
    return Blocks(copies, near[None, None].to(args.q.device), size, order=order)


def _masked_blocks(args: BlockSparseArgs) -> Blocks:
    if args.block_size not in BLOCK_SIZES:
        raise DeclinedError("it takes only blocks of 64 or 128")
    valid = None if args.kv_block_sizes is None else args.kv_block_sizes[0].int()
    return Blocks(args[:3], args.block_mask, args.block_size, valid)


def as_blocks(args: Any, padded_to: tuple[int, ...] = BLOCK_SIZES) -> Blocks:
    """`padded_to` has the sizes of block that suit the peer, where tiles need padding."""
    if args.q.dtype not in (torch.bfloat16, torch.float16):
        raise DeclinedError("it takes only bf16 and fp16")
    if isinstance(args, SlidingTileArgs):
        return tile_blocks(args) if args.order == "tile" else _padded_tile_blocks(args, padded_to)
    return _masked_blocks(args) if isinstance(args, BlockSparseArgs) else _chunk_blocks(args)
