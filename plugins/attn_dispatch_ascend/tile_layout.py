"""Cuts a canvas's tiles into whole blocks and leftover keys. All tensors here are on the host."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch_ascend.geometry import Canvas, Window, numbers


class Leftovers(NamedTuple):
    """Dense problems end to end: queries that share a window, and the leftover keys in it."""

    queries: Tensor
    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]


class Visits(NamedTuple):
    """What one window makes of a `Layout`."""

    chosen: Tensor
    """Boolean, `[query blocks, key blocks]`."""
    full: bool
    """Whether every query sees a whole block that is not text."""
    leftovers: list[Leftovers]
    """None of them gathers more keys than the call has."""


def _unless_in_order(tokens: Tensor, length: int) -> Tensor | None:
    return None if torch.equal(tokens, numbers(length)) else tokens


def _joined(problems: Sequence[tuple[Tensor, Tensor]]) -> Leftovers:
    queries, keys = zip(*problems, strict=True)
    return Leftovers(torch.cat(queries), torch.cat(keys), [*map(len, queries)], [*map(len, keys)])


class Layout:
    """Where the vendor finds each token: tile by tile, then the text, which counts as a last tile.

    A tile's queries are filled up to whole blocks with copies of one of them. Its keys cannot be,
    so those past its last whole block are left over.
    """

    def __init__(self, canvas: Canvas, block: int) -> None:
        self._tile_counts, text_tile = canvas.tile_counts, math.prod(canvas.tile_counts)
        tiles, tokens = canvas.tile_numbers().sort(stable=True)
        text = numbers(canvas.text_tokens)
        tiles = pad(tiles, (0, len(text)), value=text_tile)
        tokens = torch.cat(
            [tokens + len(text), text] if canvas.text_first else [tokens, text + len(tokens)]
        )
        self._tokens, self._tiles, length = tokens, tiles, len(tokens)
        sizes = tiles.bincount(minlength=text_tile + 1)
        rank = numbers(length) - (sizes.cumsum(0) - sizes)[tiles]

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
        self.keys_before_text = int(is_whole.sum()) - len(text)

        self._row_tiles, self._column_tiles = tiles[rank % block == 0], tiles[is_whole][::block]
        self._leftover_keys, self._leftover_tiles = tokens[~is_whole], tiles[~is_whole]

    def visits(self, window: Window) -> Visits:
        sees, place = window.sight(self._tile_counts)
        text_tile = len(sees)
        sees, place = pad(sees, (0, 1, 0, 1), value=True), pad(place, (0, 1), value=text_tile)
        chosen = sees[self._row_tiles][:, self._column_tiles]
        full = bool(chosen[:, self._column_tiles < text_tile].any(1).all())
        return Visits(chosen, full, list(self._leftovers(sees, place)))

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
def visits(canvas: Canvas, block: int, window: Window) -> Visits:
    return layout(canvas, block).visits(window)
