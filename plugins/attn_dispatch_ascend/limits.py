"""The vendor's limits, as reasons to decline. docs/kernels/ascend.md gives their sources."""

import math
from collections.abc import Iterator

from attn_dispatch.plugin import BlockSparseArgs, Direction, FloydArgs, Problem, schedules
from attn_dispatch_ascend import runtime
from attn_dispatch_ascend.geometry import Canvas

# The vendor writes "2K", "1M" and "2M"; the smaller reading is safe under both.
FLOYD_BATCH = 2_000
LENGTH = 1_000_000
FUSION_BATCH = 2_000_000
HEADS = 256
INFER_BATCH = 65_536
INFER_GROUP = 64
_INFER_DECODE_KEYS = 262_144
_INFER_LENGTH = 20_971_520
KEY_BLOCK = 128
"""The block-sparse op's blocks of keys are multiples of this."""
_SPARSE_HEAD_SIZES = {"forward": (64, 128), "backward": (128,)}
# Its pages state no largest size, but its source computes some offsets in 32 bits.
_SPARSE_ELEMENTS = 2**31 - 1

_FLOYD_HEAD_SIZES = (32, 64, 128)
# The vendor's scores are fp32, in which a scale must neither round to 0 nor overflow them.
_SCALES = 2.0**-126, 2.0**64

# Estimates, not measurements. `reference` multiplies in fp32 and makes about this many passes
# over the scores, where the fused op multiplies in 16 bits and makes one.
_REFERENCE_COST = 8
# Padded work (scores times channels) below this is 2 GFLOP: less than launching `reference`.
_NEGLIGIBLE_WORK = 1 << 28
# Gathering writes and reads again every key that a tile visits. The block-sparse op is preferred
# while padding multiplies its work by no more than this.
GATHERING_COST = 2


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def floyd_padded_sizes(args: FloydArgs) -> tuple[int, int, int, int]:
    """I, K, J and D as the vendor takes them."""
    _, _, rows, columns, pivots = args.score_shape
    channels = min(size for size in _FLOYD_HEAD_SIZES if size >= args.q.shape[4])
    return round_up(rows, 16), round_up(columns, 128), round_up(pivots, 128), channels


def sparse_head_size(head_size: int, direction: Direction) -> int:
    return min(size for size in _SPARSE_HEAD_SIZES[direction] if size >= head_size)


def key_repeats(block: int) -> int:
    """How often each key is given, so that `block` keys fill a block of the vendor's."""
    return KEY_BLOCK // math.gcd(block, KEY_BLOCK)


def sparse_block(args: schedules.TiledArgs) -> int:
    """How many of our tokens make a block for the block-sparse op."""
    if isinstance(args, BlockSparseArgs):
        return min(args.block_size, round_up(max(args.q.shape[2], args.k.shape[2]), KEY_BLOCK))
    canvas = Canvas.of(args)
    tokens = canvas.tile_tokens
    if tokens % KEY_BLOCK == 0 and tokens * math.prod(canvas.tile_counts) == math.prod(
        canvas.shape
    ):
        return tokens
    return KEY_BLOCK if tokens >= KEY_BLOCK else KEY_BLOCK // 2


def _at_most(what: str, size: int, most: int) -> Iterator[str]:
    if size > most:
        yield f"takes at most {most:,} {what}, not {size:,}"


def _check_scale(problem: Problem) -> Iterator[str]:
    scale, (least, most) = problem.args.scale, _SCALES
    if scale and not least <= abs(scale) <= most:
        yield f"takes a `scale` of 0, or from {least:.2g} to {most:.2g} in size, not {scale:g}"


def check_floyd(problem: Problem) -> Iterator[str]:
    yield from _check_scale(problem)
    args: FloydArgs = problem.args
    batch, heads, *sizes = args.score_shape
    padded = floyd_padded_sizes(args)
    yield from _at_most("rows in a batch", batch, FLOYD_BATCH)
    yield from _at_most("heads", heads, HEADS)
    yield from _at_most("nodes after padding", max(padded[:3]), LENGTH)
    for axis, name in ((1, "H"), (3, "K")):
        if args.mask is not None and args.mask.shape[axis] > 1 and args.mask.stride(axis):
            yield f"takes no mask that varies over {name}, only one that broadcasts to [B,1,I,1,J]"
    waste = math.prod(padded) / (math.prod(sizes) * problem.head_size)
    if waste > _REFERENCE_COST and batch * heads * math.prod(padded) > _NEGLIGIBLE_WORK:
        yield f"padding I, K, J and D to {padded} would take {waste:.1f} times the work"


def check_tiled(problem: Problem) -> Iterator[str]:
    yield from _check_scale(problem)
    args = problem.args
    # A tile may visit every key, and block_sparse gathers whole blocks.
    keys = args.k.shape[2]
    if problem.op == "block_sparse":
        keys = round_up(keys, min(args.block_size, keys))
    yield from _at_most("tokens", max(args.q.shape[2], keys), LENGTH)


def check_sparse(problem: Problem, direction: Direction) -> Iterator[str]:
    yield from runtime.check_sparse_op(direction)
    args, block, least = problem.args, sparse_block(problem.args), KEY_BLOCK // 2
    (batch, heads, queries, _), keys = args.q.shape, args.k.shape[2]
    # Blocks that `kv_block_sizes` cuts short are gathered.
    yield from (check_tiled if "kv_block_sizes" in problem.options else _check_scale)(problem)
    if problem.op == "sliding_chunk_2d" and args.mode == "exact":
        yield 'has no mask within a block, which `mode="exact"` needs'
        return
    if problem.op != "block_sparse":
        canvas = Canvas.of(args)
        if (tokens := canvas.tile_tokens) < least:
            yield f"takes tiles or chunks of at least {least} tokens, not {tokens}"
            return
        queries = math.prod(canvas.tile_counts) * round_up(tokens, block) + canvas.text_tokens
    elif block % least:
        yield f"takes a `block_size` that is a multiple of {least}, not {args.block_size}"
        return
    channels, repeats = sparse_head_size(problem.head_size, direction), key_repeats(block)
    if (waste := repeats * channels / problem.head_size) > GATHERING_COST:
        padded = f"blocks of {repeats * block} keys and a head size of {channels}"
        yield f"padding to {padded} would take {waste:.1f} times the work"
    operand = max(queries, repeats * keys) * channels
    mask = -(-queries // block) * -(-keys // block)
    yield from _at_most(
        "elements in a tensor", batch * heads * max(operand, mask), _SPARSE_ELEMENTS
    )


def check_split_k(problem: Problem) -> Iterator[str]:
    yield from _check_scale(problem)
    args = problem.args
    _, heads, queries, _ = args.q.shape
    yield from _at_most("heads", heads, HEADS)
    yield from _at_most("query heads for each KV head", heads // args.k.shape[1], INFER_GROUP)
    if queries == 1:
        yield from _at_most("keys for a single query", args.capacity, _INFER_DECODE_KEYS)
    else:
        yield from _at_most("tokens", max(queries, args.capacity), _INFER_LENGTH)
