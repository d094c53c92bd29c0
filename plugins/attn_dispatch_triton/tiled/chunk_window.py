"""What the size of sliding_chunk_2d's window decides. Nothing here imports Triton."""

from __future__ import annotations

from torch import Tensor

from attn_dispatch.plugin import SlidingChunk2dArgs

# Around a patch. Its columns are the bits of a word, which is also shifted by their number.
WIDEST_RECTANGLE = 31
SQUARE_SIDE = 8  # of a patch of 64 tokens


def centre(rel_bias: Tensor, window: int) -> Tensor:
    """The view of a bias, or of its gradient, that a smaller window would have."""
    border = (rel_bias.shape[1] - (4 * window - 1)) // 2
    return rel_bias[:, border:-border, border:-border]


def within_grid(args: SlidingChunk2dArgs) -> SlidingChunk2dArgs:
    """The same attention with the window cut to the grid, since workspaces grow with it."""
    window = max(args.grid)
    if args.window <= window or args.rel_bias is None:  # without a bias, it comes cut
        return args
    return args._replace(window=window, rel_bias=centre(args.rel_bias, window))


def uses_patches(args: SlidingChunk2dArgs) -> bool:
    """Whether patches take fewer steps than single chunks."""
    if args.neighbor is not None:
        return False
    if args.mode == "exact":
        return SQUARE_SIDE + 2 * args.window <= WIDEST_RECTANGLE
    return 2 * args.window**2 <= SQUARE_SIDE**2
