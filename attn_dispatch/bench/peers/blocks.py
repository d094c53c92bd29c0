"""The tiled ops as patterns of whole blocks, for the peers that take lists of blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers.base import DeclinedError, Runner
from attn_dispatch.ops import sliding_tile
from attn_dispatch.plugin import BlockSparseArgs, SlidingChunk2dArgs, SlidingTileArgs

BLOCK_SIZES = (128, 64)
"""What these peers take, the faster first."""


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


def sorted_into_chunks(args: SlidingChunk2dArgs) -> tuple[tuple[Tensor, ...], Tensor]:
    """Copies of q, k and v with the tokens of each chunk together, and that order."""
    (height, width), window = args.grid, args.window
    if height % window or width % window or args.num_global:
        raise DeclinedError("chunk order needs whole chunks and no global tokens")
    order = torch.arange(height * width, device=args.q.device)
    order = order.view(-1, window, width // window, window).transpose(1, 2).flatten()
    return tuple(t.detach()[:, :, order].requires_grad_(t.requires_grad) for t in args[:3]), order


def _chunk_blocks(args: SlidingChunk2dArgs) -> Blocks:
    size = args.window**2
    if size not in BLOCK_SIZES or args.rel_bias is not None or args.mode != "chunk":
        raise DeclinedError('it is run on chunks of 64 tokens only, in mode "chunk" without biases')
    copies, order = sorted_into_chunks(args)
    places = torch.cartesian_prod(*(torch.arange(side // args.window) for side in args.grid))
    near = (places[:, None] - places).abs().amax(-1) <= 1
    return Blocks(copies, near[None, None].to(args.q.device), size, order=order)


def _masked_blocks(args: BlockSparseArgs) -> Blocks:
    if args.block_size not in BLOCK_SIZES:
        raise DeclinedError("it takes only blocks of 64 or 128")
    valid = None if args.kv_block_sizes is None else args.kv_block_sizes[0].int()
    return Blocks(args[:3], args.block_mask, args.block_size, valid)


def as_blocks(args: Any) -> Blocks:
    if args.q.dtype not in (torch.bfloat16, torch.float16):
        raise DeclinedError("it takes only bf16 and fp16")
    if isinstance(args, SlidingTileArgs):
        return tile_blocks(args)
    return _masked_blocks(args) if isinstance(args, BlockSparseArgs) else _chunk_blocks(args)
