"""An e4m3 cache: its conversion, its scales, and the queries that meet it.

One instruction turns two e4m3 numbers into fp16, and bf16 takes several. So a bf16 query is
multiplied in fp16, after a power of two has moved each row's largest element to the top of that
range. That is exact unless the row spans more than about 2**31.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

FP16_TOP = tl.constexpr(14)
# It leaves room in fp32 for a sum of products with e4m3 numbers.
BF16_TOP = tl.constexpr(100)
# Weights are rounded to fp16 at this size, where the small ones do not underflow.
WEIGHT_GAIN = tl.constexpr(2.0**14)
# Values have to be transposed on their way to the tensor cores, which is fast only for 16-bit
# elements. So they travel as pairs of channels, and this converts the even or the odd ones.
_CONVERT = """{{
    .reg .b32 sorted;
    .reg .b16 even, odd;
    prmt.b32 sorted, $1, 0, 0x3120;
    mov.b32 {{even, odd}}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, {half};
}}"""
EVEN, ODD = (tl.constexpr(_CONVERT.format(half=half)) for half in ("even", "odd"))


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _excess(pieces, TOP: tl.constexpr):
    """By how much the exponent of each row's largest element exceeds TOP."""
    largest = tl.max(tl.abs(pieces[0].to(tl.float32)), 1)
    for i in tl.static_range(1, len(pieces)):
        largest = tl.maximum(largest, tl.max(tl.abs(pieces[i].to(tl.float32)), 1))
    return (largest.to(tl.int32, bitcast=True) >> 23) - (127 + TOP)


@triton.jit
def as_fp16(pieces):
    """A bf16 query in fp16, the factor for each row's scores, and whether nothing was lost."""
    shift = tl.maximum(_excess(pieces, FP16_TOP), -126)
    down, up = _power_of_two(-shift)[:, None], _power_of_two(shift)
    narrow = [(piece.to(tl.float32) * down).to(tl.float16) for piece in pieces]
    lost = 0
    for i in tl.static_range(len(pieces)):
        restored = narrow[i].to(tl.float32) * up[:, None]
        lost += tl.sum((restored != pieces[i].to(tl.float32)).to(tl.int32))
    return narrow, up, lost == 0


@triton.jit
def as_bf16(pieces):
    """A bf16 query whose products cannot overflow, and the factor for each row's scores."""
    shift = tl.maximum(_excess(pieces, BF16_TOP), 0)
    down = _power_of_two(-shift)[:, None]
    return [(piece.to(tl.float32) * down).to(tl.bfloat16) for piece in pieces], _power_of_two(shift)


@triton.jit
def head_scale(scales, kv_head, stride):
    """What one head's keys or values are multiplied by. Without a stride, `scales` is a number."""
    return scales if stride is None else tl.load(scales + kv_head.to(tl.int64) * stride)


@triton.jit
def widened(tile, dtype: tl.constexpr, HALF: tl.constexpr):
    """A tile of the cache in `dtype`. Of pairs of channels, HALF takes the EVEN or ODD ones."""
    if HALF is not None:
        tile = tl.inline_asm_elementwise(HALF, "=r,r", [tile], tl.float16, is_pure=True, pack=2)
    elif tile.dtype != dtype:
        tile = tile.to(tl.float16)
    return tile.to(dtype)
