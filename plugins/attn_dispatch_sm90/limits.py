"""What the kernels decline, beyond the limits that a Kernel states as data."""

import math
from collections.abc import Iterator

from attn_dispatch.plugin import Problem

UNIT = 64
BLOCK_SIZES = (64, 128, 256)
MAX_TOKENS = 2**29
MAX_UNITS = 2**30


def _check_size(problem: Problem) -> Iterator[str]:
    batch, heads, queries, _ = problem.args.q.shape
    tokens = max(queries, problem.args.k.shape[2])
    if tokens > MAX_TOKENS:
        yield f"a sequence has {tokens} tokens; it takes at most {MAX_TOKENS}"
    units = batch * heads * -(-tokens // UNIT)
    if units > MAX_UNITS:
        yield f"all heads hold {units} runs of {UNIT} tokens; it takes at most {MAX_UNITS}"


def check_sliding_tile(problem: Problem) -> Iterator[str]:
    yield from _check_size(problem)
    canvas, tile = problem.args.canvas, problem.args.tile
    if math.prod(tile) % UNIT:
        yield f"tile {tile} holds {math.prod(tile)} tokens; it takes multiples of {UNIT}"
    if any(size % step for size, step in zip(canvas, tile, strict=True)):
        yield f"tile {tile} does not divide canvas {canvas}"


def check_block_sparse(problem: Problem) -> Iterator[str]:
    yield from _check_size(problem)
    if problem.args.block_size not in BLOCK_SIZES:
        yield f"block_size is {problem.args.block_size}; it takes 64, 128 or 256"
