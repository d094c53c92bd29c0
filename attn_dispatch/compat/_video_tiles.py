"""Moves a video's tokens between raster order and tiles."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import attn_dispatch as ad


class VideoTiles:
    """The tiles of a `(T, H, W)` canvas. Build it once for each canvas.

    Tiles are in row-major order, and so are the tokens within one. A tile at an edge may be short.

    Attributes:
        block_sizes: int32 `[tiles]`: the tokens in each tile, FastVideo's `variable_block_sizes`.
        order: The raster positions of the tokens, tile by tile and without padding.
        inverse: The permutation that undoes `order`.
    """

    def __init__(
        self,
        canvas: Sequence[int],
        tile: Sequence[int] = (4, 4, 4),
        device: torch.device | str | None = None,
    ) -> None:
        for name, sizes in (("canvas", canvas), ("tile", tile)):
            if len(sizes) != 3 or not all(isinstance(size, int) and size > 0 for size in sizes):
                raise ad.InvalidInputError(f"`{name}` is {sizes}; expected 3 positive integers.")
        self.canvas, self.tile = tuple(canvas), tuple(tile)
        # Built axis by axis, each token's tile, its place in that tile, and each tile's size.
        number = place = torch.zeros((), dtype=torch.int64, device=device)
        volume = number + 1
        for length, step in zip(canvas, tile, strict=True):
            position = torch.arange(length, device=device)
            extent = (length - position[::step]).clamp(max=step)
            number = number[..., None] * len(extent) + position // step
            place = place[..., None] * extent[position // step] + position % step
            volume = volume[..., None] * extent
        number, place, volume = number.flatten(), place.flatten(), volume.flatten()
        self.block_sizes = volume.int()
        self.inverse = (volume.cumsum(0) - volume)[number] + place
        self.order = self.inverse.argsort()
        self._slots = number * math.prod(tile) + place
        self._padded_length = len(volume) * math.prod(tile)

    def pad(self, x: Tensor, dim: int = -2) -> Tensor:
        """Raster-ordered tokens on axis `dim` as whole tiles: real tokens first, then zeros."""
        self._check(x, dim, math.prod(self.canvas))
        shape = list(x.shape)
        shape[dim] = self._padded_length
        return x.new_zeros(shape).index_copy_(dim, self._slots, x)

    def unpad(self, x: Tensor, dim: int = -2) -> Tensor:
        """The inverse of `pad`."""
        self._check(x, dim, self._padded_length)
        return x.index_select(dim, self._slots)

    def _check(self, x: Tensor, dim: int, tokens: int) -> None:
        if x.shape[dim] != tokens:
            raise ad.InvalidInputError(
                f"`x` has {x.shape[dim]} tokens on axis {dim}; expected {tokens} for canvas "
                f"{self.canvas} in tiles of {self.tile}. `dim` names the token axis."
            )
