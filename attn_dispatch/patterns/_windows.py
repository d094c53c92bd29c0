"""The recall of every window of `sliding_tile` at once, and the cheapest that is enough."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.patterns import _inputs, _sample
from attn_dispatch.plugin import SlidingTileArgs, accumulation_dtype, device_constant, schedules

Window = tuple[int, ...]


class WindowRecalls(NamedTuple):
    """What `window_recalls` measured. Only `recalls` depends on the data.

    To combine calls on one canvas and tile, join them along the batch axis, or average them:
    `first._replace(recalls=torch.cat([first.recalls, second.recalls]))`.
    """

    windows: tuple[Window, ...]
    """Every distinct window `(t, h, w)`, the cheapest first. The last is dense attention."""
    densities: tuple[float, ...]
    """For each window, the share of all pairs of tokens that it visits. Text counts, its padding
    too."""
    recalls: Tensor
    """`[B,H,windows]`, on the device of `q`. The last is exactly 1."""

    def cheapest(self, recall: float) -> list[int]:
        """For each head, the index of the first window with this recall, averaged over the batch.

        It waits for the device. A recall of 1 gives dense attention.
        """
        _inputs.check_share("recall", recall)
        if recall == 1 or not len(self.recalls):
            return [len(self.windows) - 1] * self.recalls.shape[1]
        means = self.recalls.mean(0).cpu()
        if spoilt := means.isnan().any(1).nonzero().flatten().tolist():
            came = f"or `k` holds NaN or infinity outside the padding, in head {spoilt[0]}"
            raise _inputs.wrong("q", came, "finite values")
        enough = means >= recall
        enough[:, -1] = True
        return enough.byte().argmax(1).tolist()


def search_windows(
    q: Tensor,
    k: Tensor,
    *,
    canvas: Sequence[int],
    tile: Sequence[int],
    order: str,
    recall: float = 0.9,
    text_len: Any = None,
    text_first: bool = False,
    scale: float | None = None,
    samples: int | None = 1024,
    seed: int = 0,
) -> list[Window]:
    """For each head, the cheapest window with that recall, as `sliding_tile`'s `window` takes it.

    The recall is averaged over the batch. The other arguments are those of `window_recalls`.
    It waits for the device.
    """
    _inputs.check_share("recall", recall)
    video: dict[str, Any] = {"canvas": canvas, "tile": tile, "order": order, "scale": scale}
    found = window_recalls(
        q, k, **video, text_len=text_len, text_first=text_first, samples=samples, seed=seed
    )
    return [found.windows[index] for index in found.cheapest(recall)]


def window_recalls(
    q: Tensor,
    k: Tensor,
    *,
    canvas: Sequence[int],
    tile: Sequence[int],
    order: str,
    text_len: Any = None,
    text_first: bool = False,
    scale: float | None = None,
    samples: int | None = 256,
    seed: int = 0,
) -> WindowRecalls:
    """The recall of every window for each head, from one sample of queries, without a sync.

    Each figure is what `recall("sliding_tile", ...)` gives for that window and sample. A head with
    NaN in a valid key or a sampled video query gets NaN.

    Args:
        q, k, canvas, tile, order, text_len, text_first, scale: As `sliding_tile` takes them.
        samples: How many queries to measure; None for all. The time follows it.
        seed: Which queries those are. Give each call its own if you average several.
    """
    options = {"canvas": canvas, "tile": tile, "order": order, "scale": scale, "window": (1, 1, 1)}
    options |= {"text_len": text_len, "text_first": text_first}
    args = _inputs.described("sliding_tile", q, k, options)
    args = args._replace(tile=tuple(map(min, args.tile, args.canvas)))
    if text_len is not None:
        text_len = _inputs.lengths_on(q.device, "text_len", text_len, args.text_tokens)
    padding = _sample.text_padding(text_len, args.text_tokens, len(q))
    rows = _sample.sampled_rows(q, samples, seed)
    windows, densities, places = _candidates(args.canvas, args.tile, args.text_tokens)

    lost = q.new_zeros(*q.shape[:2], len(windows), dtype=accumulation_dtype(q.dtype))
    # A row holds one group's scores, and then every head's sums by tile.
    group = q.shape[1] // max(1, k.shape[1])
    held = max(
        group * k.shape[2], 2 * math.prod((*q.shape[:2], *(n + 1 for n in args.tile_counts)))
    )
    for part in _sample.in_parts(rows, held) if q.numel() else ():
        weights = _sample.dense_weights(q, k, part, args.scale, padding, args.text_start)
        by_tile = torch.cat([_by_tile(args, some) for *_, some in weights])
        lost += _lost_weight(args, part - args.video_start, by_tile).reshape_as(lost)
    recalls = (1 - lost / len(rows)).clamp(0, 1)[..., device_constant(places, q.device)]
    return WindowRecalls(windows, densities, recalls)


def _sizes(count: int) -> list[int]:
    """The distinct windows on an axis of `count` tiles."""
    return [*range(1, count, 2), count]


def _pairs(length: int, edge: int, size: int) -> int:
    """How many pairs of positions on one axis see each other."""
    if size * edge >= length:
        return length * length
    missing = -length % edge  # From the last tile, which the last `size // 2 + 1` tiles see.
    return length * size * edge - ((size // 2 + 1) * edge - missing) * missing


@functools.lru_cache(maxsize=16)
def _candidates(
    canvas: Window, tile: Window, text: int
) -> tuple[tuple[Window, ...], tuple[float, ...], tuple[int, ...]]:
    """Windows by density, their densities, and their places in the product of the axes' sizes."""
    sizes = [_sizes(-(-length // edge)) for length, edge in zip(canvas, tile, strict=True)]
    video = math.prod(canvas)
    everything = (video + text) ** 2
    ranked = sorted(
        (math.prod(map(_pairs, canvas, tile, window)) + everything - video**2, place, window)
        for place, window in enumerate(itertools.product(*sizes))
    )
    pairs, places, windows = zip(*ranked, strict=True)
    return windows, tuple(count / everything for count in pairs), places


def _tile_sums(weights: Tensor, axis: int, edge: int) -> Tensor:
    if edge == 1:
        return weights
    rest = weights.shape[axis] % edge
    whole, last = weights.split([weights.shape[axis] - rest, rest], axis)
    sums = whole.unflatten(axis, (-1, edge)).sum(axis + 1)
    return torch.cat([sums, last.sum(axis, keepdim=True)], axis) if rest else sums


def _by_tile(args: SlidingTileArgs, weights: Tensor) -> Tensor:
    """From `[heads,rows,keys]` to `[heads,rows,*tile counts]`."""
    weights = weights.narrow(2, args.video_start, args.video_tokens)
    if args.order == "tile":
        return weights.unflatten(2, (*args.tile_counts, -1)).sum(-1)
    weights = weights.unflatten(2, args.canvas)
    for axis, edge in enumerate(args.tile):
        weights = _tile_sums(weights, 2 + axis, edge)
    return weights


def _window_bounds(args: SlidingTileArgs, tokens: Tensor) -> Tensor:
    """`[axes,2,sizes,rows]`: the first tile that a query sees, and the end. Short axes repeat."""
    counts = args.tile_counts
    unit, lengths, edges = 1, args.canvas, args.tile
    if args.order == "tile":
        unit, lengths, edges = math.prod(args.tile), counts, (1, 1, 1)
    steps = [unit * math.prod(lengths[axis + 1 :]) for axis in range(3)]
    table = device_constant([*steps, *lengths, *edges, *counts], tokens.device)
    step, length, edge, count = table.view(4, 3, 1, 1)
    sizes = torch.arange(1, max(counts) + 2, 2, device=tokens.device)[:, None].minimum(count)
    first = schedules.window_start(tokens // step % length // edge, sizes, count)
    return torch.stack([first, first + sizes], 1)


def _lost_weight(args: SlidingTileArgs, tokens: Tensor, by_tile: Tensor) -> Tensor:
    """`[heads,windows]`: what lies outside each window, summed over these tokens of the video."""
    # Each axis in turn goes from tiles to window sizes, by differences of running sums. These are
    # many times faster along an outer axis.
    kept = torch.nn.functional.pad(by_tile, (1, 0) * 3).permute(2, 3, 4, 0, 1).contiguous()
    for bounds, count in zip(_window_bounds(args, tokens), args.tile_counts, strict=True):
        index = bounds[:, : len(_sizes(count))].reshape(-1, 1, 1, 1, len(tokens))
        first, end = kept.cumsum(0).gather(0, index.expand(-1, *kept.shape[1:])).chunk(2)
        kept = (end - first).movedim(0, 2)
    kept = kept.flatten(0, 2)
    in_video = (tokens >= 0) & (tokens < args.video_tokens)
    return (kept[-1] - kept).where(in_video, 0).sum(2).T
