"""Moves a video's tokens between raster order and tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn_dispatch as ad

MOST_TOKENS = 2**31 - 1


class Tables(NamedTuple):
    block_sizes: Tensor
    order: Tensor
    inverse: Tensor
    slots: Tensor
    """Where each token goes among the padded tiles."""


def check_video(canvas: Sequence[int], tile: Sequence[int]) -> None:
    for name, sizes in (("canvas", canvas), ("tile", tile)):
        if len(sizes) != 3 or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ad.InvalidInputError(f"`{name}` is {sizes}; expected 3 positive integers.")
    if math.prod(canvas) > MOST_TOKENS:
        raise ad.InvalidInputError(f"`canvas` is {canvas}; expected at most {MOST_TOKENS} tokens.")


def build_tables(canvas: Sequence[int], tile: Sequence[int], device: torch.device) -> Tables:
    # Built axis by axis, each token's tile, its place in that tile, and each tile's size.
    number = place = torch.zeros((), dtype=torch.int64, device=device)
    volume = number + 1
    for length, edge in zip(canvas, tile, strict=True):
        position, step = torch.arange(length, device=device), min(edge, length)
        extent = (length - position[::step]).clamp(max=step)
        number = number[..., None] * extent.shape[0] + position // step
        place = place[..., None] * extent[position // step] + position % step
        volume = volume[..., None] * extent
    number, place, volume = number.flatten(), place.flatten(), volume.flatten()
    inverse = (volume.cumsum(0) - volume)[number] + place
    slots = number * min(math.prod(tile), MOST_TOKENS) + place
    return Tables(volume.int(), inverse.argsort(), inverse, slots)


def holds_data(new: Tensor) -> bool:
    """Whether a tensor made now is of use once the present mode, trace or capture is over."""
    if torch.compiler.is_compiling() or type(new) is not Tensor or new.is_meta:
        return False
    return not (new.is_cuda and torch.cuda.is_current_stream_capturing())


class VideoTiles:
    """The tiles of a `(T, H, W)` canvas. Build it once for each canvas.

    Tiles are in row-major order, and so are the tokens within one. A tile at an edge may be short.
    The attributes are on `device`; `pad` and `unpad` take tensors on any. An instance does not
    depend on the mode it was built in: inference, fake tensors or a default device of "meta".
    """

    block_sizes: Tensor
    """int32 `[tiles]`: the tokens in each tile, FastVideo's `variable_block_sizes`."""
    order: Tensor
    """The raster positions of the tokens, tile by tile and without padding."""
    inverse: Tensor
    """The permutation that undoes `order`."""

    def __init__(
        self,
        canvas: Sequence[int],
        tile: Sequence[int] = (4, 4, 4),
        device: torch.device | str | None = None,
    ) -> None:
        check_video(canvas, tile)
        self.canvas, self.tile = tuple(canvas), tuple(tile)
        self._kept: dict[str, Tables] = {}
        probe = torch.empty(0, device=device)
        self._device = device if probe.is_meta else probe.device
        if holds_data(probe):
            self._tables(self._device)

    def __getattr__(self, name: str) -> Any:
        if name not in ("block_sizes", "order", "inverse"):
            raise AttributeError(f"'VideoTiles' object has no attribute {name!r}")
        return getattr(self._tables(self._device), name)

    def __getstate__(self) -> dict[str, Any]:
        # A copy would take on the mode that it is made in, and loading may move tensors.
        return vars(self) | {"_kept": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_kept" not in state:  # Release 0.1.0 saved the tables themselves.
            kept = {"_kept": {}, "_device": state["order"].device}
            state = {"canvas": state["canvas"], "tile": state["tile"], **kept}
        vars(self).update(state)

    def _tables(self, device: torch.device | str | None) -> Tables:
        probe = torch.empty(0, device=device)
        place = f"{probe.device.type}:{probe.device.index}"
        takes_real = torch.compiler.is_dynamo_compiling() or type(probe) is Tensor
        if takes_real and place in self._kept:
            return self._kept[place]
        if not holds_data(probe):
            return build_tables(self.canvas, self.tile, probe.device)
        with torch.inference_mode(False):  # Autograd refuses to save an inference tensor.
            self._kept[place] = build_tables(self.canvas, self.tile, probe.device)
        return self._kept[place]

    def pad(self, x: Tensor, dim: int = -2) -> Tensor:
        """Raster-ordered tokens on axis `dim` as whole tiles: real tokens first, then zeros."""
        self._check(x, dim, math.prod(self.canvas))
        shape = list(x.shape)
        shape[dim] = self._padded_length()
        return x.new_zeros(shape).index_copy_(dim, self._tables(x.device).slots, x)

    def unpad(self, x: Tensor, dim: int = -2) -> Tensor:
        """The inverse of `pad`."""
        self._check(x, dim, self._padded_length())
        return x.index_select(dim, self._tables(x.device).slots)

    def _padded_length(self) -> int:
        pairs = zip(self.canvas, self.tile, strict=True)
        tokens = math.prod([(length + edge - 1) // edge * edge for length, edge in pairs])
        if tokens > MOST_TOKENS:
            raise ad.InvalidInputError(
                f"`tile` is {self.tile}, which pads canvas {self.canvas} to {tokens} tokens; "
                f"expected at most {MOST_TOKENS}."
            )
        return tokens

    def _check(self, x: Tensor, dim: int, tokens: int) -> None:
        if not -x.ndim <= dim < x.ndim:
            raise ad.InvalidInputError(f"`dim` is {dim}; expected one of the {x.ndim} axes of `x`.")
        if x.shape[dim] != tokens:
            raise ad.InvalidInputError(
                f"`x` has {x.shape[dim]} tokens on axis {dim}; expected {tokens} for canvas "
                f"{self.canvas} in tiles of {self.tile}. `dim` names the token axis."
            )
