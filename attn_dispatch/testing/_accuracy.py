"""The accuracy rule. Tolerances live here and nowhere else.

Against fp64, a result may err twice as much as the plain formula in the same dtype, plus a few
roundings of the result and of the terms that cancel in it. That holds both for the largest error
and for the root mean square.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import accumulation_dtype

PLAIN_FACTOR = 2
ROUNDINGS = 3
"""In the inputs' dtype: of the weights, of the saved output, and of the result."""
EXPONENT_ROUNDINGS = 8
"""In the accumulation dtype, at the size of the logits: `exp` turns them into relative errors."""


class Expected(NamedTuple):
    exact: Tensor
    plain: Tensor
    cancelling: Tensor | None
    """For a gradient: the size of the terms that cancel in it."""
    dtype: torch.dtype
    """The precision that the result is entitled to."""
    largest_logit: float


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def assert_accurate(name: str, result: Tensor, expected: Expected) -> None:
    exact = expected.exact
    if result.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(result.shape)}, not {list(exact.shape)}")
    result = result.detach().to(exact.device).double()
    finite = exact.isfinite()
    misplaced = torch.where(finite, ~result.isfinite(), result != exact)
    if bool(misplaced.any()):
        at = tuple(misplaced.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}{list(at)} is {float(result[at])}, not {float(exact[at]):.4g} "
            f"({int(misplaced.sum())} such elements: unwritten, overflowed or leaked from padding)"
        )
    precision, sums = torch.finfo(expected.dtype), torch.finfo(accumulation_dtype(expected.dtype))
    roundings = ROUNDINGS * precision.eps + EXPONENT_ROUNDINGS * sums.eps * (
        1 + expected.largest_logit
    )
    exact = exact.masked_fill(~finite, 0)
    error = (result - exact).masked_fill(~finite, 0)
    # Where the plain formula itself overflows, it sets no bar.
    plain_error = (expected.plain.double() - exact).nan_to_num(0, 0, 0)
    for measure, norm in (("largest", _largest), ("rms", _root_mean_square)):
        size = norm(exact) + (0 if expected.cancelling is None else norm(expected.cancelling))
        allowed = PLAIN_FACTOR * norm(plain_error) + roundings / 2 * size
        allowed += ROUNDINGS * precision.smallest_normal * precision.eps
        if not norm(error) <= allowed:
            worst = [int(i) for i in torch.unravel_index(error.abs().argmax(), error.shape)]
            raise AssertionError(
                f"{name} errs by {norm(error):.3g} ({measure}; worst at {worst}), over the allowed "
                f"{allowed:.3g}; the plain formula errs by {norm(plain_error):.3g}"
            )


def assert_zero(name: str, result: Tensor, where: Tensor, why: str) -> None:
    if bool((result.detach().to(where.device)[where] != 0).any()):
        raise AssertionError(f"{name} is not exactly 0 {why}")


def largest_logit(lse: Tensor) -> float:
    return _largest(lse.detach().masked_fill(lse == -math.inf, 0))
