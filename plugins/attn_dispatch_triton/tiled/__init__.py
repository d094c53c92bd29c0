"""Kernels for the three ops in which a tile of queries visits a list of key tiles."""

from __future__ import annotations

from collections.abc import Iterator

from attn_dispatch.plugin import Problem, lazy
from attn_dispatch_triton.limits import triton_kernel
from attn_dispatch_triton.tiled.chunk_window import within_grid

HEAD_SIZES = range(1, 257)
BLOCK_SIZES = (64, 128, 256)
# Token numbers are 32-bit, with room to spare for the overhang of the last tile.
MAX_TOKENS = 2**29
# Past this, the multiplication that stands in for a division in the main loop is inexact.
MAX_WINDOW = 256
# The workspace for rel_bias's gradient grows with the fourth power of the window.
MAX_WINDOW_FOR_BIAS_GRADIENT = 32


def _length_objections(problem: Problem) -> Iterator[str]:
    tokens = max(problem.args.q.shape[2], problem.args.k.shape[2])
    if tokens > MAX_TOKENS:
        yield f"takes at most {MAX_TOKENS} tokens, got {tokens}"


def _block_sparse_objections(problem: Problem) -> Iterator[str]:
    yield from _length_objections(problem)
    if problem.args.block_size not in BLOCK_SIZES:
        yield f"block_size must be one of {BLOCK_SIZES}, got {problem.args.block_size}"


def _sliding_chunk_objections(problem: Problem) -> Iterator[str]:
    yield from _length_objections(problem)
    window = within_grid(problem.args).window
    if window > MAX_WINDOW:
        yield f"window must be at most {MAX_WINDOW}, got {window}"
    elif "rel_bias" in problem.gradients and window > MAX_WINDOW_FOR_BIAS_GRADIENT:
        yield (
            f"the gradient of rel_bias needs a window of at most {MAX_WINDOW_FOR_BIAS_GRADIENT}, "
            f"got {window}"
        )


_OPS = {
    "block_sparse": ({"kv_block_sizes", "block_size"}, _block_sparse_objections),
    "sliding_tile": ({"text_len", "text_first"}, _length_objections),
    "sliding_chunk_2d": (
        {"mode", "num_global", "neighbor"}
        | {"rel_bias", "global_bias", "grad:rel_bias", "grad:global_bias"},
        _sliding_chunk_objections,
    ),
}

KERNELS = tuple(
    triton_kernel(
        op=op,
        direction=direction,
        run=lazy(f"{__name__}.{op}:{direction}"),
        head_sizes=HEAD_SIZES,
        options=frozenset({*options, "return_lse"}),
        deterministic=True,
        check=check,
    )
    for op, (options, check) in _OPS.items()
    for direction in ("forward", "backward")
)
