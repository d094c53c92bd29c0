"""sliding_tile and sliding_chunk_2d as one problem: tiles that see tiles, and global tokens.

All tensors here are on the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import SlidingChunk2dArgs, SlidingTileArgs, schedules

SlidingArgs = SlidingTileArgs | SlidingChunk2dArgs


def numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class Canvas(NamedTuple):
    """A video with its text, or an image with its global tokens, which act as text does."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    order: str
    text_tokens: int
    text_first: bool

    @classmethod
    def of(cls, args: SlidingArgs) -> "Canvas":
        if isinstance(args, SlidingTileArgs):
            return cls(args.canvas, args.tile, args.order, args.text_tokens, args.text_first)
        return cls(args.grid, (args.window, args.window), "raster", args.num_global, True)

    @property
    def tile_counts(self) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(self.shape, self.tile, strict=True))

    @property
    def tile_tokens(self) -> int:
        """In the largest tile."""
        return math.prod(map(min, self.tile, self.shape))

    def tile_numbers(self) -> Tensor:
        """For each token but the text."""
        tokens = numbers(math.prod(self.shape))
        if self.order == "tile":
            return tokens // self.tile_tokens
        places, tiles = torch.unravel_index(tokens, self.shape), torch.zeros_like(tokens)
        for place, step, count in zip(places, self.tile, self.tile_counts, strict=True):
            tiles = tiles * count + place // step
        return tiles


class Sight(NamedTuple):
    sees: Tensor
    """Boolean, `[tiles,tiles]`."""
    place: Tensor
    """A tile's number for each tile. Tiles that share it see the same."""


class TileWindow(NamedTuple):
    size: tuple[int, ...]

    def sight(self, counts: tuple[int, ...]) -> Sight:
        tiles = numbers(math.prod(counts))
        sees, corner = tiles.new_ones((len(tiles),) * 2, dtype=torch.bool), torch.zeros_like(tiles)
        axes = zip(torch.unravel_index(tiles, counts), self.size, counts, strict=True)
        for position, size, count in axes:
            first = schedules.window_start(position, size, count)
            sees &= (first[:, None] <= position) & (position < first[:, None] + size)
            corner = corner * count + first
        return Sight(sees, corner)


class ChunkWindow(NamedTuple):
    offsets: frozenset[tuple[int, int]]
    cyclic: bool

    def sight(self, counts: tuple[int, ...]) -> Sight:
        tiles, (rows, columns) = numbers(math.prod(counts)), counts
        sees = tiles.new_zeros((len(tiles),) * 2, dtype=torch.bool)
        for dx, dy in self.offsets:
            x, y = tiles // columns + dx, tiles % columns + dy
            exists = ((x == x % rows) & (y == y % columns)) | self.cyclic
            sees[tiles[exists], (x % rows * columns + y % columns)[exists]] = True
        return Sight(sees, tiles)


Window = TileWindow | ChunkWindow


def windows(args: SlidingArgs) -> list[Window]:
    """One for each head."""
    if isinstance(args, SlidingTileArgs):
        return [TileWindow(size) for size in args.window]
    if args.neighbor is None:
        offsets = {(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)}
    else:
        dx, dy = args.neighbor.clamp(-1, 1).tolist()
        offsets = {(0, 0), (dx, dy)}
    return [ChunkWindow(frozenset(offsets), args.mode == "cyclic")] * args.q.shape[1]
