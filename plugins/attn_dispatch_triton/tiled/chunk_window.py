"""Cuts a window that is larger than the grid, since tables and workspaces grow with it."""

from __future__ import annotations

from torch import Tensor

from attn_dispatch.plugin import SlidingChunk2dArgs


def centre(rel_bias: Tensor, window: int) -> Tensor:
    """The view of a bias, or of its gradient, that a smaller window would have."""
    border = (rel_bias.shape[1] - (4 * window - 1)) // 2
    return rel_bias[:, border:-border, border:-border]


def within_grid(args: SlidingChunk2dArgs) -> SlidingChunk2dArgs:
    """The same attention, with a window no larger than the grid's longer side."""
    window = max(args.grid)
    if args.window <= window or args.rel_bias is None:  # without a bias, it comes cut
        return args
    return args._replace(window=window, rel_bias=centre(args.rel_bias, window))
