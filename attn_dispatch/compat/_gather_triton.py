"""A Triton kernel that reorders tokens, and takes the means of their blocks on the way."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _COLUMNS = 32, 128


@triton.jit(do_not_specialize=["length", "blocks"])
def _gather_kernel(
    x,
    order,
    out,
    means,
    length,
    blocks,
    x_batch,
    x_head,
    x_token,
    x_channel,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SKIPS_NAN: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    SPANS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    columns = tl.program_id(0) % SPANS * COLUMNS + tl.arange(0, COLUMNS)
    block, batch = tl.program_id(0) // SPANS % blocks, tl.program_id(0) // SPANS // blocks
    head, channel = (columns // HEAD_SIZE).to(tl.int64), (columns % HEAD_SIZE).to(tl.int64)
    x += batch.to(tl.int64) * x_batch + (head * x_head + channel * x_channel)[None, :]
    out += batch.to(tl.int64) * length * WIDTH + columns[None, :]

    total = tl.zeros((COLUMNS,), tl.float32)
    count = tl.zeros((COLUMNS,), tl.int32) + tl.minimum(length - block * BLOCK, BLOCK)
    for start in range(0, BLOCK, TOKENS):
        offsets = start + tl.arange(0, TOKENS)
        places = block.to(tl.int64) * BLOCK + offsets
        real = (offsets < BLOCK) & (places < length)
        inside = real[:, None] & (columns < WIDTH)[None, :]
        rows = tl.load(
            x + tl.load(order + places, real, other=0)[:, None] * x_token, inside, other=0
        )
        tl.store(out + places[:, None] * WIDTH, rows, inside)
        if means is not None:
            wide = rows.to(tl.float32)
            if SKIPS_NAN:
                count -= tl.sum((wide != wide).to(tl.int32), 0)
            total += tl.sum(tl.where(wide == wide, wide, 0) if SKIPS_NAN else wide, 0)
    if means is not None:
        row = (batch * HEADS + head) * blocks + block
        tl.store(means + row * HEAD_SIZE + channel, total / tl.maximum(count, 1), columns < WIDTH)


def gather(
    x: Tensor, order: Tensor, out: Tensor, means: Tensor | None, block_size: int, skips_nan: bool
) -> None:
    """Fills `out`, which is `[B,S,H,D]` in memory, and the contiguous `means` `[B,H,blocks,D]`."""
    batch, heads, length, head_size = x.shape
    blocks, spans = -(-length // block_size), -(-heads * head_size // _COLUMNS)
    with torch.cuda.device_of(x):
        _gather_kernel[(batch * blocks * spans,)](
            *(x, order, out, means, length, blocks, *x.stride()),
            *(heads, head_size, block_size, skips_nan, _TOKENS, _COLUMNS),
            num_warps=1,  # With more, the sums cross warps, and take longer than the copy.
        )
