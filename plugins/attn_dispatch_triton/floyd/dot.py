"""The matrix product of two tiles, in the precision that the call is entitled to.

The "bf16x6" product is spelt out here because Triton's own splits its operands with conversion
instructions, which run at an eighth of the rate of these integer ones.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _peel(x):
    """`x` rounded to bf16, and the exact remainder."""
    bits = (x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rounded = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return rounded, x - bits.to(tl.float32, bitcast=True)


@triton.jit
def _thirds(x, TRANSPOSE: tl.constexpr):
    high, rest = _peel(x)
    middle, rest = _peel(rest)
    low = rest.to(tl.bfloat16)
    if TRANSPOSE:
        high, middle, low = tl.trans(high), tl.trans(middle), tl.trans(low)
    return high, middle, low


@triton.jit
def dot(
    a, b, total, PRECISION: tl.constexpr,
    TRANSPOSE_A: tl.constexpr = False, TRANSPOSE_B: tl.constexpr = False,
):  # fmt: skip
    """a @ b, plus `total` unless that is None."""
    if PRECISION == "bf16x6":
        a0, a1, a2 = _thirds(a, TRANSPOSE_A)
        b0, b1, b2 = _thirds(b, TRANSPOSE_B)
        # Tensor cores truncate their sums: the small terms go first, and `total` is added outside.
        product = tl.dot(a0, b2, tl.dot(a2, b0, tl.dot(a1, b1)))
        product = tl.dot(a0, b0, tl.dot(a0, b1, tl.dot(a1, b0, product)))
        if total is not None:
            product += total
    else:
        if TRANSPOSE_A:
            a = tl.trans(a)
        if TRANSPOSE_B:
            b = tl.trans(b)
        product = tl.dot(a, b, total, input_precision=PRECISION)
    return product
