"""What happens to scores between the product and the softmax.

Each change is one function. That of an option which was not given compiles to nothing.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attn_dispatch_triton.split_k.addresses import row_offsets, wide
from attn_dispatch_triton.split_k.softmax import LOG2_E, rebase


@triton.jit
def capped(scores, softcap):
    """`softcap * tanh(scores / softcap)`. The hardware's tanh is too coarse for an fp32 LSE."""
    if softcap is not None:
        ratio = scores * (1 / softcap)
        far = softcap - 2 * softcap / (tl.exp2(ratio * (2 * LOG2_E)) + 1)
        # Near zero that difference cancels. This fit of tanh(x) / x has fp32's precision there.
        square = ratio * ratio
        near = (square * 0.0172344841 - 0.0530417862) * square + 0.133258168
        near = (near * square - 0.333331407) * square + 1
        scores = tl.where(square < 0.25, near * scores, far)
    return scores


@triton.jit
def biased(scores, bias, key, ALIGN: tl.constexpr):
    tensor, strides, place, exists, capacity = bias
    if tensor is not None:
        rows = row_offsets(place[0], place[1], place[2], strides, ALIGN)
        # Aligned rows are read in whole vectors; what that adds to padding is masked afterwards.
        inside = exists[:, None] & (key < capacity // ALIGN * ALIGN)[None, :]
        column = key if ALIGN > 1 else wide(key, strides[3])
        scores += tl.load(tensor + rows[:, None] + column[None, :], inside, 0.0).to(tl.float32)
    return scores


@triton.jit
def masked(scores, key, row_keys, FROM_FIRST_KEY: tl.constexpr):
    """Hides the keys outside each row's range."""
    begin, end = row_keys
    seen = key[None, :] < end[:, None]
    if not FROM_FIRST_KEY:
        seen &= key[None, :] >= begin[:, None]
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def with_sink(largest, weight, acc, sink):
    """The state after one more key, whose natural score is `sink` and whose value is 0."""
    largest, factor, weights = rebase(largest, sink[:, None], 1, LOG2_E)
    return largest, weight * factor + tl.sum(weights, 1), acc * factor[:, None]
