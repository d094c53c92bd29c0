"""Which of self-attention's tokens lie on the canvas, and where the others are."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._windows import Triple


class Tokens(NamedTuple):
    canvas: Triple
    text: int = 0
    before: int = 0
    """Tokens of conditioning images that precede the canvas. Like text, they see everything."""
    after: int = 0

    @property
    def others(self) -> int:
        return self.text + self.before + self.after

    @property
    def total(self) -> int:
        return math.prod(self.canvas) + self.others


def _repeats(positions: Tensor, size: int, axis: int) -> int:
    """How many leading runs of `size` positions repeat the first, each further along `axis`."""
    runs = positions[: len(positions) // size * size].view(-1, size, 3)
    moves = runs[1:] - runs[:-1]
    moved = (moves[..., axis] > 0).all(1)
    moves[..., axis] = 0
    return 1 + int((moved & (moves == 0).flatten(1).all(1)).cumprod(0).sum())


def _leading_grid(positions: Tensor) -> Triple:
    width = _repeats(positions, 1, 2)
    height = _repeats(positions, width, 1)
    return _repeats(positions, height * width, 0), height, width


def _image(positions: Tensor) -> Tokens | None:
    """Reference images follow the canvas, and differ from it in the first coordinate."""
    _, height, width = _leading_grid(positions)
    rest = positions[height * width :]
    return (
        None
        if (rest[:, 0] == positions[0, 0]).any()
        else Tokens((1, height, width), after=len(rest))
    )


def _video(positions: Tensor) -> Tokens | None:
    """Conditioning frames precede the canvas."""
    canvas = _, height, width = _leading_grid(-positions.flip(0))
    before = len(positions) - math.prod(canvas)
    if before and (height * width == 1 or before % (height * width)):
        return None
    frames = positions[:, 1:].reshape(-1, height * width, 2)
    return Tokens(canvas, before=before) if (frames == frames[-1]).all() else None


def from_positions(positions: Tensor, is_image: bool) -> Tokens:
    """`positions` is `[B,S,3]`: each token's frame, row and column."""
    rows = positions.detach().cpu().double().contiguous() if positions.numel() else ()
    found = set(map(_image if is_image else _video, rows))
    if len(found) != 1 or (tokens := found.pop()) is None:
        name = "img_ids" if is_image else "video_coords"
        raise InvalidInputError(
            f"`{name}` does not list one canvas row by row, the same for the whole batch, so the "
            f"tokens' neighbours are unknown. It has {positions.shape[1]} positions in "
            f"{positions.dtype}."
        )
    return tokens


class Order(NamedTuple):
    """Moves the tokens off the canvas to one side of it, and back."""

    sizes: tuple[int, ...]
    """Of the runs of tokens as they come."""
    moved: tuple[int, ...]
    """The runs' numbers in their new order; empty if they can stay."""
    text_first: bool

    def gather(self, tensor: Tensor) -> Tensor:
        if not self.moved:
            return tensor
        runs = tensor.transpose(1, 2).split(list(self.sizes), 1)
        return torch.cat([runs[n] for n in self.moved], 1).transpose(1, 2)

    def scatter(self, tensor: Tensor) -> Tensor:
        sizes = tuple(self.sizes[n] for n in self.moved)
        back = tuple(map(self.moved.index, range(len(self.moved))))
        return Order(sizes, back, self.text_first).gather(tensor)


def _shard(length: int, rank: int, ranks: int) -> range:
    size, longer = divmod(length, ranks)
    return range(rank * size + min(rank, longer), (rank + 1) * size + min(rank + 1, longer))


@functools.lru_cache(maxsize=256)
def order_of(tokens: Tokens, text_first: bool, ranks: int) -> Order:
    """Ulysses shards text and picture apart, so the text of each rank lies beside its picture."""
    start, end = tokens.before, tokens.before + math.prod(tokens.canvas)
    runs: list[tuple[int, bool]] = []
    for rank in range(ranks):
        text = [(len(_shard(tokens.text, rank, ranks)), False)]
        own = _shard(end + tokens.after, rank, ranks)
        picture = [
            (len(range(max(low, own.start), min(high, own.stop))), on_canvas)
            for low, high, on_canvas in (
                (0, start, False),
                (start, end, True),
                (end, own.stop, False),
            )
        ]
        runs += [run for run in (text + picture if text_first else picture + text) if run[0]]
    sizes, on_canvas = zip(*runs, strict=True)
    if list(on_canvas) == sorted(on_canvas, reverse=True):
        return Order(sizes, (), False)
    moved = tuple(sorted(range(len(runs)), key=on_canvas.__getitem__))
    return Order(sizes, () if moved == tuple(range(len(runs))) else moved, True)
