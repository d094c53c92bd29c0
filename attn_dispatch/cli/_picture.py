"""The figure of `attn-dispatch show`: the whole pattern, and one query's view in space."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from attn_dispatch.ops.floyd import FloydArgs
from attn_dispatch.ops.sliding_chunk_2d import SlidingChunk2dArgs
from attn_dispatch.ops.sliding_tile import SlidingTileArgs

Sees = Callable[[Tensor], Tensor]
"""The `[rows,keys]` mask for some query rows."""

_PIXELS = 512
_ROWS_AT_ONCE = 16
_STYLE: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": 1.25, "interpolation": "nearest"}


class _View(NamedTuple):
    query: int
    seen: Tensor
    mark: tuple[int, int]
    """The query's row and column in `seen`."""
    labels: tuple[str, str]
    title: str


def _video_view(args: SlidingTileArgs, sees: Sees, query: int | None) -> _View | None:
    tokens = torch.arange(args.video_tokens) + args.video_start
    if args.order == "tile":
        tokens = tokens.view(*args.tile_counts, *args.tile).permute(0, 3, 1, 4, 2, 5)
    tokens = tokens.reshape(args.canvas)
    query = int(tokens[tuple(n // 2 for n in args.canvas)]) if query is None else query
    if not 0 <= query - args.video_start < args.video_tokens:
        return None
    t, y, x = (tokens == query).nonzero()[0].tolist()
    seen = sees(torch.tensor([query]))[0, tokens]
    frames = seen.flatten(1).any(1).nonzero()[:, 0]
    title = f"token {query}, in frame {t}, sees frames {frames[0]} to {frames[-1]}"
    return _View(query, seen[t], (y, x), ("height", "width"), title)


def _image_view(args: SlidingChunk2dArgs, sees: Sees, query: int | None) -> _View | None:
    nx, ny = args.grid
    query = args.num_global + nx // 2 * ny + ny // 2 if query is None else query
    if query < args.num_global:
        return None
    seen = sees(torch.tensor([query]))[0, args.num_global :].view(nx, ny)
    return _View(
        query, seen, divmod(query - args.num_global, ny), ("x", "y"), f"token {query} sees"
    )


def _pair_view(args: FloydArgs, sees: Sees, query: int | None) -> _View:
    _, _, rows, columns, pivots = args.score_shape
    query = rows // 3 * columns + 2 * columns // 3 if query is None else query
    i, k = divmod(query, columns)
    used = sees(torch.tensor([query]))[0]
    seen = torch.zeros(max(rows, pivots), max(columns, pivots), dtype=torch.bool)
    seen[i, :pivots] |= used
    seen[:pivots, k] |= used
    title = f"pair ({i}, {k}) reads pairs ({i}, j) and (j, {k})"
    return _View(query, seen, (i, k), ("first node", "second node"), title)


_VIEWS: dict[type, Callable[[Any, Sees, int | None], _View | None]] = {
    SlidingTileArgs: _video_view,
    SlidingChunk2dArgs: _image_view,
    FloydArgs: _pair_view,
}


def _draw_matrix(axes: Axes, op: str, queries: int, sees: Sees) -> None:
    """Large patterns are sampled by row, and averaged over neighbouring keys."""
    rows = torch.linspace(0, queries - 1, min(queries, _PIXELS), dtype=torch.float64).round().long()
    keys = sees(rows[:1]).shape[1]
    pool = torch.nn.AdaptiveAvgPool1d(min(keys, _PIXELS))
    shares = torch.cat([pool(sees(part).float()) for part in rows.split(_ROWS_AT_ONCE)])
    axes.imshow(
        shares.tolist(), extent=(-0.5, keys - 0.5, queries - 0.5, -0.5), aspect="auto", **_STYLE
    )
    labels = ("pair (i, k)", "pivot j") if op == "floyd" else ("query", "key")
    title = f"{op}: about {float(shares.mean()):.0%} attended"
    axes.set(ylabel=labels[0], xlabel=labels[1], title=title)


def draw(op: str, args: Any, sees: Sees, query: int | None) -> Figure:
    view = _VIEWS[type(args)](args, sees, query) if type(args) in _VIEWS else None
    figure = Figure(figsize=(9 if view else 5, 4), layout="constrained")
    panels = figure.subplots(1, 2 if view else 1, squeeze=False)[0]
    _draw_matrix(panels[0], op, math.prod(args[0].shape[2:-1]), sees)
    if (followed := view.query if view else query) is not None:
        panels[0].axhline(followed, color="tab:orange", linewidth=1)
    if view:
        panels[1].imshow(view.seen.float().tolist(), **_STYLE)
        panels[1].plot(view.mark[1], view.mark[0], "o", color="tab:orange")
        panels[1].set(ylabel=view.labels[0], xlabel=view.labels[1], title=view.title)
    for panel in panels:
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return figure
