"""The online softmax. Its state is each row's largest score, sum of weights and output."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def rebase(largest, scores, axis: tl.constexpr, TO_LOG2: tl.constexpr):
    """One step: the new maximum, the old sums' factor, and the weights.

    TO_LOG2 is LOG2_E for natural scores, and 1 for scores that have been multiplied by it.
    """
    new_largest = tl.maximum(largest, tl.max(scores, axis))
    base = tl.where(new_largest == float("-inf"), 0.0, new_largest)
    weights = tl.exp2((scores - tl.expand_dims(base, axis)) * TO_LOG2)
    return new_largest, tl.exp2((largest - base) * TO_LOG2), weights


@triton.jit
def finish(largest, weight):
    """The factor that normalises an output, and the LSE. A row without keys gives 0."""
    divisor = tl.where(weight == 0, 1.0, weight)
    return 1 / divisor, largest + tl.log2(divisor) * LN_2
