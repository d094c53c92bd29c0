"""Cuts a video's tiles into whole blocks and leftover keys. All tensors here are on the host."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import SlidingTileArgs, schedules
from attn_dispatch_ascend import limits


class Leftovers(NamedTuple):
    """Dense problems end to end: queries that share a window, and the leftover keys in it."""

    queries: Tensor
    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]


class Window(NamedTuple):
    chosen: Tensor
    """Boolean, `[query blocks, key blocks]`."""
    full: bool
    """Whether every query sees a whole block of video."""
    leftovers: list[Leftovers]
    """None of them gathers more keys than the call has."""


def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _unless_in_order(tokens: Tensor, length: int) -> Tensor | None:
    return None if torch.equal(tokens, _numbers(length)) else tokens


def _joined(problems: Sequence[tuple[Tensor, Tensor]]) -> Leftovers:
    queries, keys = zip(*problems, strict=True)
    return Leftovers(torch.cat(queries), torch.cat(keys), [*map(len, queries)], [*map(len, keys)])


class Video(NamedTuple):
    canvas: tuple[int, ...]
    tile: tuple[int, ...]
    tile_counts: tuple[int, ...]
    order: str
    video_start: int
    text_start: int
    text_tokens: int
    block: int

    @classmethod
    def of(cls, args: SlidingTileArgs) -> "Video":
        places = (args.video_start, args.text_start, args.text_tokens)
        block = limits.sparse_block(args)
        return cls(args.canvas, args.tile, args.tile_counts, args.order, *places, block)

    def tile_numbers(self) -> Tensor:
        """For each token of the video."""
        tokens = _numbers(math.prod(self.canvas))
        if self.order == "tile":
            return tokens // math.prod(self.tile)
        places, numbers = torch.unravel_index(tokens, self.canvas), torch.zeros_like(tokens)
        for place, step, count in zip(places, self.tile, self.tile_counts, strict=True):
            numbers = numbers * count + place // step
        return numbers


class Layout:
    """Where the vendor finds each token: tile by tile, then the text, which counts as a last tile.

    A tile's queries are filled up to whole blocks with copies of one of them. Its keys cannot be,
    so those past its last whole block are left over.
    """

    def __init__(self, video: Video) -> None:
        block, self._tile_counts = video.block, video.tile_counts
        tiles, tokens = video.tile_numbers().sort(stable=True)
        text_tile = math.prod(video.tile_counts)
        tiles = torch.cat([tiles, tiles.new_full([video.text_tokens], text_tile)])
        text = _numbers(video.text_tokens) + video.text_start
        tokens = torch.cat([tokens + video.video_start, text])
        self._tokens, self._tiles, length = tokens, tiles, len(tokens)
        sizes = tiles.bincount(minlength=text_tile + 1)
        rank = _numbers(length) - (sizes.cumsum(0) - sizes)[tiles]

        blocks = -(-sizes // block)
        slots = (blocks.cumsum(0) - blocks)[tiles] * block + rank
        queries = tokens[rank % block == 0].repeat_interleave(block)[: int(slots[-1]) + 1]
        queries[slots] = tokens
        self.queries = _unless_in_order(queries, length)
        """The token in each slot. This and the next two are None where tokens keep their places."""
        self.slots = None if self.queries is None else slots[tokens.argsort()]
        """The slot of each token's query."""
        is_whole = (rank < (sizes // block * block)[tiles]) | (tiles == text_tile)
        self.keys = _unless_in_order(tokens[is_whole], length)
        self.copies = (slots.bincount() == 0).nonzero()[:, 0]
        """The slots that only fill a block."""
        self.video_keys = int(is_whole.sum()) - video.text_tokens

        self._row_tiles, self._column_tiles = tiles[rank % block == 0], tiles[is_whole][::block]
        self._leftover_keys, self._leftover_tiles = tokens[~is_whole], tiles[~is_whole]

    def window(self, window: Sequence[int]) -> Window:
        tiles = _numbers(math.prod(self._tile_counts))
        sees, first_tile = tiles.new_ones((len(tiles) + 1,) * 2, dtype=torch.bool), 0 * tiles
        positions = torch.unravel_index(tiles, self._tile_counts)
        for position, size, count in zip(positions, window, self._tile_counts, strict=True):
            first = schedules.window_start(position, size, count)
            sees[:-1, :-1] &= (first[:, None] <= position) & (position < first[:, None] + size)
            first_tile = first_tile * count + first
        chosen = sees[self._row_tiles][:, self._column_tiles]
        full = bool(chosen[:, self._column_tiles < len(tiles)].any(1).all())
        place = torch.cat([first_tile, tiles.new_full([1], len(tiles))])
        return Window(chosen, full, list(self._leftovers(sees, place)))

    def _leftovers(self, sees: Tensor, place: Tensor) -> Iterator[Leftovers]:
        """Tiles whose windows have one `place` share one copy of its leftover keys."""
        places, order = place[self._tiles].sort(stable=True)
        problems: list[tuple[Tensor, Tensor]] = []
        gathered = 0
        for members in order.split(places.unique_consecutive(return_counts=True)[1].tolist()):
            keys = self._leftover_keys[sees[self._tiles[members[0]]][self._leftover_tiles]]
            if gathered + len(keys) > len(self._tokens):
                yield _joined(problems)
                problems, gathered = [], 0
            if len(keys):
                problems.append((self._tokens[members], keys))
                gathered += len(keys)
        if problems:
            yield _joined(problems)


# A model repeats a few canvases and windows in every layer and step.
layout = functools.lru_cache(maxsize=8)(Layout)


@functools.lru_cache(maxsize=64)
def window(video: Video, size: tuple[int, ...]) -> Window:
    return layout(video).window(size)
