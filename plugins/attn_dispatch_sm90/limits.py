"""What the kernels decline, beyond the limits that a Kernel states as data."""

import math
import operator
from collections.abc import Iterator

from attn_dispatch.plugin import Problem, SlidingTileArgs

UNIT = 64
BLOCK_SIZES = (64, 128, 256)
MAX_TOKENS = 2**29
MAX_UNITS = 2**30
MAX_RAGGED_TOKENS = 2**24
MAX_SCALE = 2.0**127  # Times log2(e), it must fit fp32.
MAX_NODES = 64
# Larger graphs take clusters of more than 8 blocks, which a part of a card may not fit.
MAX_NODES_ON_ANY_DEVICE, WHOLE_CARD_MULTIPROCESSORS = 32, 100
MAX_NODE_STRIDE = 2**30 - 1  # In elements of up to four bytes.
MAX_GRAPH_HEADS = 2**31 - 1
MAX_FLOYD_FACTOR = 2.0**64  # For the scale, the softcap and its inverse, which are applied in fp32.


def _check_either_op(problem: Problem) -> Iterator[str]:
    if abs(scale := problem.args.scale) > MAX_SCALE:
        yield f"`scale` is {scale:g}; it takes at most {MAX_SCALE:.2g} in size"
    batch, heads, queries, _ = problem.args.q.shape
    tokens = max(queries, problem.args.k.shape[2])
    if tokens > MAX_TOKENS:
        yield f"a sequence has {tokens} tokens; it takes at most {MAX_TOKENS}"
    units = batch * heads * -(-tokens // UNIT)
    if units > MAX_UNITS:
        yield f"all heads hold {units} runs of {UNIT} tokens; it takes at most {MAX_UNITS}"


def tile_on_canvas(args: SlidingTileArgs) -> tuple[int, ...]:
    return tuple(map(min, args.tile, args.canvas))


def is_even(args: SlidingTileArgs) -> bool:
    """Whether all tiles are whole and made of whole units, so that they are read in place."""
    tile = tile_on_canvas(args)
    return math.prod(tile) % UNIT == 0 and not any(map(operator.mod, args.canvas, tile))


def check_sliding_tile(problem: Problem) -> Iterator[str]:
    yield from _check_either_op(problem)
    args = problem.args
    if is_even(args):
        return
    batch, heads, tokens, _ = args.q.shape
    ragged = f"where tiles are cut short or hold no multiple of {UNIT} tokens"
    if tokens > MAX_RAGGED_TOKENS:
        yield f"a sequence has {tokens} tokens; {ragged}, it takes at most {MAX_RAGGED_TOKENS}"
    tiles = batch * heads * math.prod(args.tile_counts)
    if tiles > MAX_UNITS // 2:
        yield f"all heads hold {tiles} tiles; {ragged}, it takes at most {MAX_UNITS // 2}"


def check_block_sparse(problem: Problem) -> Iterator[str]:
    yield from _check_either_op(problem)
    if problem.args.block_size not in BLOCK_SIZES:
        yield f"block_size is {problem.args.block_size}; it takes 64, 128 or 256"


def check_floyd(problem: Problem) -> Iterator[str]:
    args = problem.args
    batch, heads, *nodes = args.score_shape
    whole_card = problem.device.multiprocessors >= WHOLE_CARD_MULTIPROCESSORS
    if max(nodes) > (most := MAX_NODES if whole_card else MAX_NODES_ON_ANY_DEVICE):
        yield f"I, K and J are {nodes}; on this device it takes graphs of at most {most} nodes"
    if batch * heads > MAX_GRAPH_HEADS:
        yield f"all graphs have {batch * heads} heads; it takes at most {MAX_GRAPH_HEADS}"
    if abs(args.scale) > MAX_FLOYD_FACTOR:
        yield f"`scale` is {args.scale:g}; it takes at most {MAX_FLOYD_FACTOR:.2g} in size"
    if args.softcap is not None and max(args.softcap, 1 / args.softcap) > MAX_FLOYD_FACTOR:
        span = f"{1 / MAX_FLOYD_FACTOR:.2g} to {MAX_FLOYD_FACTOR:.2g}"
        yield f"`softcap` is {args.softcap:g}; it takes {span}"
    # The output and the gradients are dense in the order of these, and cannot be copied instead.
    for name, tensor in zip(args._fields[:5], args, strict=False):
        batch_outermost = tensor.stride(0) == max(tensor.stride()) > 0
        if math.prod(tensor.shape[batch_outermost:]) > MAX_NODE_STRIDE:
            yield f"one graph of `{name}` spreads over more than {MAX_NODE_STRIDE} elements"
